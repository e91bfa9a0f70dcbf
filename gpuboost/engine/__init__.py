"""The one boosting loop and the one grower, over whichever kernel set a fit has."""
