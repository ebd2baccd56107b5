"""Real photos: reading and writing files, finding and aligning faces, pasting edits back."""
