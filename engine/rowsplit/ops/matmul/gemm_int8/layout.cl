// How pack_int8.cl lays out the activations: by pairs of groups, and within a pair by source, which is a row of
// activations. A source has 64 bytes of codes, as [quad][group][side], and a float4 of both steps and both sums.
// Tensor cores read neighbouring sources' codes together; without them, the scales keep the codes out of one bank.

// BY_CHUNK, it goes by chunks of 256 columns and then by source, so that a step's few sources lie together. A source has
// the codes of four pairs, and then (step, sum) of each group.
#define TOKEN_CHUNK_BYTES 320

#define TENSOR_CORES (NVIDIA >= 75)
#define PAIR_BYTES(sources) (80 * (sources))
#define CODES_AT(source) ((TENSOR_CORES ? 64 : 80) * (source))
#define SCALES_AT(source, sources) (TENSOR_CORES ? 64 * (sources) + 16 * (source) : 80 * (source) + 64)
