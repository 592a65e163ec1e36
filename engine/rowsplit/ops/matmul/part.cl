// What every matmul kernel is given: up to three matrices that multiply the same activations. Each has
// a run of work-groups of its own, so a group meets one format. With GATED, the first two are gate and
// up, one run of groups serves both, and the result goes to the first one's output.

typedef struct {
  __global const uchar *weights;
  __global const float *bias;
  __global float *out;
  int first;  // where this slice's rows begin in the bias, the residual and the output
  int rows, pitch;
  int group, groups;  // this work-group's number within the matrix's run, and the run's length
} part;

#define PART_ARGUMENTS(n) \
  __global const uchar *weights##n, __global const float *bias##n, __global float *out##n, int first##n, int rows##n, int pitch##n, int groups##n
#define PARTS_ARGUMENTS PART_ARGUMENTS(0), PART_ARGUMENTS(1), PART_ARGUMENTS(2), __global const float *residual
#define PART(n, group) {weights##n, bias##n, out##n, first##n, rows##n, pitch##n, group, groups##n}

// Declares `p`, the part that work-group `number` serves, its index `which`, and `up`.
#define CHOOSE_PART(number)                                                                          \
  const int which = (number) < groups0 ? 0 : (number) < groups0 + groups1 ? 1 : 2;                   \
  const part up = PART(1, (number) - groups0), third = PART(2, (number) - groups0 - groups1);        \
  part p = PART(0, number);                                                                          \
  if (which == 1) p = up;                                                                            \
  if (which == 2) p = third

// Runs `call(format)` with the part's format as a constant, once for each format that differs.
#define WITH_FORMAT(call)                                                     \
  if (FORMAT_1 != FORMAT_0 && which == 1) call(FORMAT_1);                     \
  else if (FORMAT_2 != FORMAT_0 && which == 2) call(FORMAT_2);                \
  else call(FORMAT_0)

#define QUANTIZED (CODE_BITS(FORMAT_0) > 0)

// Activations are staged in groups of 32. For float weights a group is 32 floats. For quantized ones
// it is 32 signed bytes and four floats: their scale, then the scaled sums of each side and of both.
#define STAGED_WORDS (QUANTIZED ? 12 : 32)
