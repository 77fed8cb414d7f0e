"""What a model tells about itself: explanations, profiles, comparisons, summaries and pictures."""
