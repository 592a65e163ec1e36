// Makes a step's table into one for its first `cut` tokens (work-group 0) and one for the rest (work-group 1).
//
// The spans' pages stay at the same words, so the offsets to them hold. A half has no outputs, and its spans keep the
// whole step's slots of recurrent state, so an op that has such state must not be given it.

KERNEL halve_step(__global int *first_half, __global int *second_half, __global const int *step, int cut) {
  LOCAL_ARRAY int bounds[2];
  __global int *table = group_id(0) ? second_half : first_half;
  const int tokens = token_count(step), spans = span_count(step);
  const int first = group_id(0) ? LEAST(cut, tokens) : 0, end = group_id(0) ? tokens : LEAST(cut, tokens), count = end - first;
  __global const int *span_offsets = step + HEADER_WORDS + 3 * tokens + output_count(step);
  await_previous();
  if (local_id() == 0) table[0] = count, table[1] = 0, table[2] = step[2], table[3] = 0;
  if (count == 0) return;

  for (int at = local_id(); at < 2 * count; at += GROUP_SIZE) table[HEADER_WORDS + at] = step[HEADER_WORDS + 2 * first + at];
  for (int at = local_id(); at < count; at += GROUP_SIZE) table[HEADER_WORDS + 2 * count + at] = step[HEADER_WORDS + 2 * tokens + first + at];
  const int last_word = window_pages_of(step, end - 1) - step + position_of(step, end - 1) / PAGE_TOKENS;
  for (int at = pages_of(step, first) - step - SPAN_WORDS + local_id(); at <= last_word; at += GROUP_SIZE) table[at] = step[at];
  for (int index = local_id(); index < spans; index += GROUP_SIZE) {
    if (step + span_offsets[index] == pages_of(step, first)) bounds[0] = index;
    if (step + span_offsets[index] == pages_of(step, end - 1)) bounds[1] = index + 1;
  }
  group_barrier();

  if (local_id() == 0) table[3] = bounds[1] - bounds[0];
  for (int index = bounds[0] + local_id(); index < bounds[1]; index += GROUP_SIZE) {
    const span whole = span_at(step, index);
    const int offset = span_offsets[index], start = MOST(whole.first, first);
    table[HEADER_WORDS + 3 * count + index - bounds[0]] = offset;
    table[offset - SPAN_WORDS] = start - first;
    table[offset - SPAN_WORDS + 1] = LEAST(whole.first + whole.count, end) - start;
  }
}
