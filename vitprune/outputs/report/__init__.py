"""`report.html`: one file that needs no network and runs no script."""
