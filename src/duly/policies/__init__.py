"""What users configure, as validated data: schedules, step options, jobs and settings."""
