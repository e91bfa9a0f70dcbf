"""From what users pass to matrices and bin edges."""
