"""What a task uses: its programs and modules."""
