"""Source files to typed events in the `events` table."""
