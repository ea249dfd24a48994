"""LoCoMo: questions on conversations that span months (Maharana et al., arXiv 2402.17753)."""
