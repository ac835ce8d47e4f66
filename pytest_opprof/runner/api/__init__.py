"""What a test uses: the fixture and its measurements."""
