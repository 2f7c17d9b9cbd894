"""The trainer that is running: finding it, checking its set-up, and mending a resumed run."""
