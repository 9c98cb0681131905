"""Work on several processes or machines: `torchrun`, and studies that workers share."""
