// Group (head, 0, span) has a whole matrix. A lane is a column, and each strip of LANES columns lies in one
// piece, which stays in the first-level cache for a CHUNK of tokens.

#define CHUNK 32

// Takes a matrix through `count` tokens, from `source`, or zeros, to `target`.
OUTLINED void advance(__global float *out, __global const float *q, __global const float *k, __global const float *v,
                      __global const float *source, __global float *target, const float *decays, const float *moves, const int count,
                      const float scale, const int qk_pitch, const int pitch) {
  for (int first = 0; first < HEAD_DIM; first += LANES) {
    __global real *strip = (__global real *)(target + first * HEAD_DIM);
    for (int row = 0; source != target && row < HEAD_DIM; row++)
      strip[row] = source ? ((__global const real *)(source + first * HEAD_DIM))[row] : (real)0.0f;
    for (int token = 0; token < count; token++) {
      __global const float *query = q + (size_t)token * qk_pitch, *key = k + (size_t)token * qk_pitch;
      real known[4] = {(real)0.0f}, answer[4] = {(real)0.0f};
      for (int row = 0; row < HEAD_DIM; row += 4) {
        UNROLLED for (int i = 0; i < 4; i++) known[i] = real_mul_add(strip[row + i], (real)key[row + i], known[i]);
      }
      const float decay = decays[token];
      const real value = *(__global const real *)(v + (size_t)token * pitch + first);
      const real change = (value - decay * (known[0] + known[1] + (known[2] + known[3]))) * moves[token];
      for (int row = 0; row < HEAD_DIM; row += 4) {
        UNROLLED for (int i = 0; i < 4; i++) {
          const real moved = real_mul_add((real)key[row + i], change, strip[row + i] * decay);
          strip[row + i] = moved, answer[i] = real_mul_add(moved, (real)query[row + i], answer[i]);
        }
      }
      *(__global real *)(out + (size_t)token * pitch + first) = (answer[0] + answer[1] + (answer[2] + answer[3])) * scale;
    }
  }
}

KERNEL delta_rule(DELTA_ARGUMENTS) {
  if (group_id(2) >= span_count(step)) return;
  const span s = span_at(step, group_id(2));
  const int head = first_head + group_id(0);
  recurrent += (size_t)group_id(0) * slots * MATRIX_FLOATS;
  __global const float *source = s.source < 0 ? 0 : recurrent + (size_t)s.source * MATRIX_FLOATS;
  for (int done = 0, count; done < s.count; done += count) {
    const int next_snapshot = MOST(s.snapshot_tokens, done + 1);
    count = LEAST(CHUNK, (snapshot_after(s, next_snapshot) < 0 ? s.count : next_snapshot) - done);
    // A snapshot is made in its own slot, and the next tokens start from there.
    const int snapshot = snapshot_after(s, done + count);
    __global float *target = recurrent + (size_t)(snapshot < 0 ? s.target : snapshot) * MATRIX_FLOATS;
    const size_t token = s.first + done, at = token * pitch + head * HEAD_DIM;
    float decays[CHUNK], moves[CHUNK];
    for (int i = 0; i < count; i++) {
      const size_t gate = (token + i) * gate_pitch + head;
      decays[i] = decay_of(alpha[gate] + biases[head], rates[head]), moves[i] = beta_of(beta[gate]);
    }
    __global const float *q = qk + token * qk_pitch + head / key_run % key_heads * HEAD_DIM;
    advance(out + at, q, q + key_heads * HEAD_DIM, v + at, source, target, decays, moves, count, scale, qk_pitch, pitch);
    source = target;
  }
  if (snapshot_after(s, s.count) >= 0)
    for (int i = 0; i < MATRIX_FLOATS; i++) recurrent[(size_t)s.target * MATRIX_FLOATS + i] = source[i];
}
