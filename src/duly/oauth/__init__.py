"""OAuth access tokens for steps, refreshed by one worker at a time."""
