"""Work that treats each row of a tensor by itself."""
