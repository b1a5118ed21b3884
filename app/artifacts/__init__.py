"""What a run leaves on disk: its folder, the submission, and bundles."""
