"""Speed and accuracy beside other libraries. Run the modules from the repository root with `python -m`."""
