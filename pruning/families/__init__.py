"""One adapter for each model family. Nothing outside this folder knows timm's class names."""
