"""Page allocation, page tables and the prefix cache. Imports no torch: only page ids and counts change here."""
