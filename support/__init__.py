"""What a reader can skip, one job a file. It may import model.py and flow.py, and never a script."""
