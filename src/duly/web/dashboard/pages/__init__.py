"""One module for each page: `show` reads, and `act` changes something."""
