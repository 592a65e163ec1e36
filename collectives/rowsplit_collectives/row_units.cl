// Reads and writes a row in the units of a wire format.
//
// The format comes from the file before this one. It turns UNIT floats into UNIT_WORDS words with `encode`, and
// back with `decode`. If SCALED, those take the exponent of the largest float that a rank sends of the row.

#define EACH_UNIT(unit, floats) for (int unit = local_id(); unit < (floats) / UNIT; unit += GROUP_SIZE)

INLINE void read_floats(float *values, __global const float *from) {
  UNROLLED for (int i = 0; i < UNIT; i += 4) {
    const float4 four = *(__global const float4 *)(from + i);
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}

INLINE void write_floats(__global float *to, const float *values) {
  UNROLLED for (int i = 0; i < UNIT; i += 4) *(__global float4 *)(to + i) = make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]);
}

// A piece of `units` units lies in planes, so that neighbouring work-items move neighbouring bytes.
INLINE void send_unit(__global uchar *piece, const int units, const int unit, const uint *words) {
  UNROLLED for (int i = 0; i < UNIT_WORDS / 4; i++) ((__global uint4 *)piece)[i * units + unit] = make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
  if (UNIT_WORDS % 4) ((__global uint *)piece)[(UNIT_WORDS - 1) * units + unit] = words[UNIT_WORDS - 1];
}

INLINE void receive_unit(uint *words, __global const uchar *piece, const int units, const int unit) {
  UNROLLED for (int i = 0; i < UNIT_WORDS / 4; i++) load_four(words + 4 * i, piece + (i * units + unit) * 16);
  if (UNIT_WORDS % 4) words[UNIT_WORDS - 1] = ((__global const uint *)piece)[(UNIT_WORDS - 1) * units + unit];
}

INLINE int exponent_of(__global const float *from, const int floats, __local float *scratch) {
  if (!SCALED) return 0;
  uint top = 0;
  EACH_UNIT(unit, floats) {
    float values[UNIT];
    read_floats(values, from + unit * UNIT);
    UNROLLED for (int i = 0; i < UNIT; i++) top = MOST(top, as_uint(values[i]) & 0x7fffffffu);
  }
  return (int)group_most((float)(top >> 23), scratch);
}
