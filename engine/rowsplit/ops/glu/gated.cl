// The gate of a feed-forward block, for the glu kernel and for the matmuls that fuse it.

INLINE real gated(const real gate, const real up) { return gate / (1.0f + two_to(-LOG2_E * gate)) * up; }
