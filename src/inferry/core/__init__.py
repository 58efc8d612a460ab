"""What all the other packages share: errors, limits, and the types that cross between them."""
