// Lets mma_prefill.cl give a token the same bits in a step of any size, for --deterministic.
//
// The keys go in segments of SEGMENT_KEYS, which begin at multiples of that. Each segment is attended to afresh, and
// the results are folded together in order. A segment that a row does not see changes no bit of it. In a large step one
// work-group does all that, keeping its running sums in the output. With SPLITS_SEGMENTS, several work-groups store
// their segments' results, and the last of them to end folds those, unless there is only one segment.

#define SLICES CEIL_DIV(OUT_DIM, VALUE_DIM)
#define FOURS (VALUE_DIM / 4)
#define PARTIAL_FOURS (FOURS + 1)  // The last four begins with the top and the total.
#define IN_OUTPUT(dim) (OUT_DIM % VALUE_DIM == 0 || (dim) < OUT_DIM)

// `top` and `total` take in a segment's. The running sums and the segment's are then to be weighed by `by`.
INLINE void fold_scales(float *by, float *top, float *total, const float own_top, const float own_total) {
  const float most = larger(*top, own_top);
  by[0] = fast_exp2(*top - most), by[1] = fast_exp2(own_top - most);
  *top = most, *total = mul_add(own_total, by[1], *total * by[0]);
}

INLINE float folded(const float running, const float own, const float *by) { return mul_add(own, by[1], running * by[0]); }

// `sums` are a lane's, of one of its two rows. `to` is its first dimension in the output, or null if there is no such row.
INLINE void fold_in_output(float *sums, __global float *to, const int first_dim, const float *by, const bool is_first, const bool is_last) {
  UNROLLED for (int i = 0; i < VALUE_DIM / 8; i++) {
    float2 two;
    two.x = two.y = 0.0f;
    if (!is_first && to && IN_OUTPUT(first_dim + 8 * i)) two = *(__global const float2 *)(to + 8 * i);
    sums[4 * i] = folded(two.x, sums[4 * i], by), sums[4 * i + 1] = folded(two.y, sums[4 * i + 1], by);
  }
  UNROLLED for (int i = 0; i < VALUE_DIM / 8; i++) {
    float2 two;
    two.x = sums[4 * i], two.y = sums[4 * i + 1];
    if (!is_last && to && IN_OUTPUT(first_dim + 8 * i)) *(__global float2 *)(to + 8 * i) = two;
  }
}

INLINE void store_segment(__global float4 *to, const float *sums, const float top, const float total) {
  UNROLLED for (int i = 0; i < VALUE_DIM / 8; i++) {
    float2 two;
    two.x = sums[4 * i], two.y = sums[4 * i + 1];
    ((__global float2 *)to)[4 * i + local_id() % 4] = two;
  }
  if (local_id() % 4 == 0) to[FOURS] = make_float4(top, total, 0.0f, 0.0f);
}

// Folds `count` stored segments, and writes four number `four` of a slice of the head's result.
INLINE void fold_stored(__global float *head, __global const float *sink, __global const float4 *from, const int count, const int slice, const int four) {
  float top = NO_SCORE, total = 0.0f, by[2];
  float4 sums = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
  for (int first = 0; first < count; first += 8) {
    float4 more[8], scales[8];
    UNROLLED for (int i = 0; i < 8; i++) {
      __global const float4 *one = from + LEAST(first + i, count - 1) * PARTIAL_FOURS;
      more[i] = read_fresh(one + four), scales[i] = read_fresh(one + FOURS);
    }
    UNROLLED for (int i = 0; i < 8; i++) {
      if (first + i >= count) break;
      fold_scales(by, &top, &total, scales[i].x, scales[i].y);
      sums = make_float4(folded(sums.x, more[i].x, by), folded(sums.y, more[i].y, by), folded(sums.z, more[i].z, by), folded(sums.w, more[i].w, by));
    }
  }
  if (SINKS) total += fast_exp2(*sink * LOG2_E - top);
  if (slice == 0) store_log_total(head, top, total, four, FOURS);
  const float factor = 1.0f / divisor_of(total);
  if (IN_OUTPUT(slice * VALUE_DIM + 4 * four))
    ((__global float4 *)head)[slice * FOURS + four] = make_float4(sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor);
}
