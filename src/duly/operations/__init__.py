"""What a person can ask or do. Every interface is a thin layer over these."""
