// Between the passes of a round, these kernels write what the host could not know when it queued them: tokens,
// positions, noise and the slots of recurrent state. A work-item has a lane, which is one sequence.
//
// The host has written the tables of the check, and a draft model's first, with the right sizes and pages. No
// later pass is larger, so each span's pages stay where they are. For a head, `draft_step` and `draft_sampling`
// are the model's own tables. Every session runs these on its own copies, from the same sampled tokens.
//
// HEAD is 1 if a head drafts, HEAD_HAS_KV if it adds keys of its own, GUESSES if the host drafts, RECURRENT if the
// model has such state, and SAMPLES on the session that samples. The others hold only the sampling table's header.

#define SAMPLING_WORDS 12
#define OUTPUT_COUNT 1
#define FENCE_BASE 2
#define ROUND_ARGUMENTS                                                                                                       \
  __global int *table, __global int *cursors, __global const float *sampled, int sampled_pitch, int vocab, int fences, \
      __global int *step, __global int *sampling, __global int *draft_step, __global int *draft_sampling

// As round_table.py lays it out. A lane that goes on from its cursor has a negative position. The guess for
// position p is word `guesses_at + p` of the table.
typedef struct {
  int cursor, position, token, source, accepts, snapshot_tokens, snapshot, noise_low, noise_high, guesses_at;
  int accepted, state;
} lane;

// Where a sequence stands. `token` is its latest, at `position`, and has no KV yet. `made` drafts follow it.
typedef struct {
  int position, token, source, made, pages_at, draft_pages_at, settings[4], drafts[MOST_DRAFTS];
} cursor;

INLINE int checked_drafts(__global const int *table) { return table[0]; }
INLINE int new_drafts(__global const int *table) { return table[1]; }
INLINE int lane_count(__global const int *table) { return table[3]; }
INLINE __global lane *lane_at(__global int *table, const int index) {
  return (__global lane *)(table + HEADER_WORDS + index * ((int)sizeof(lane) / 4 + checked_drafts(table) + 1));
}

// A row that is not finite gives -1, and a draft model may have more tokens. Neither may reach the model.
INLINE int as_id(const float token, const int vocab) { return token >= 0.0f && token < vocab ? (int)token : 0; }

// As noise_at in scheduler/sampling.py.
INLINE void set_noise(__global int *draw, __global const lane *own, const int position) {
  ulong bits = ((ulong)(uint)own->noise_high << 32 | (uint)own->noise_low) + (ulong)(position + 1) * 0x9E3779B97F4A7C15ul;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ul;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBul;
  bits ^= bits >> 31;
  draw[4] = (int)(uint)bits, draw[5] = (int)(uint)(bits >> 32);
}

INLINE void set_token(__global int *step, const int token, const int id, const int position) {
  step[HEADER_WORDS + 2 * token] = id, step[HEADER_WORDS + 2 * token + 1] = position;
}

// The word that names the slot for the state after `token` of a check's tokens: a snapshot, or at last the target.
INLINE __global int *slot_word(__global int *pages, const int token, const int checked) { return token < checked ? pages - 8 - token : pages - 4; }

// A pass takes two bases: one for its body and head, and one for its sampling.
INLINE void number_fences(__global int *step, __global int *sampling, const uint base, const int fences) {
  step[FENCE_BASE] = (int)base, sampling[FENCE_BASE] = (int)(base + fences);
}

// All of a drafter's pass but its tokens. Each lane has `count` of them, and drafts from number `output` unless
// that is negative.
INLINE void lay_out_pass(__global int *step, __global int *sampling, __global const lane *own, __global const cursor *at,
                         const int index, const int lanes, const int count, const int output, const int source) {
  const int tokens = lanes * count, outputs = output < 0 ? 0 : lanes, pages_at = at->draft_pages_at;
  if (index == 0) step[0] = tokens, step[OUTPUT_COUNT] = sampling[OUTPUT_COUNT] = outputs;
  for (int token = 0; token < count; token++) step[HEADER_WORDS + 2 * tokens + index * count + token] = pages_at;
  if (outputs) step[HEADER_WORDS + 3 * tokens + index] = index * count + output;
  step[HEADER_WORDS + 3 * tokens + outputs + index] = pages_at;
  step[pages_at - 7] = index * count, step[pages_at - 6] = count, step[pages_at - 5] = source, step[pages_at - 3] = 0;
#if SAMPLES
  // A draft has the noise that its check will have, and no edits or mask.
  __global int *draw = sampling + HEADER_WORDS + index * SAMPLING_WORDS;
  for (int word = 0; word < 4; word++) draw[word] = at->settings[word];
  set_noise(draw, own, at->position + 1 + at->made);
  draw[6] = draw[7] = draw[8] = 0, draw[9] = index;
#endif
}

// Before the check: puts in each sequence's latest token and its drafts.
KERNEL begin_round(ROUND_ARGUMENTS) {
  const int index = group_id(0) * GROUP_SIZE + local_id();
  await_previous();
  if (index >= lane_count(table)) return;
  const int checked = checked_drafts(table), count = checked + 1, lanes = lane_count(table), first = index * count;
  __global const lane *own = lane_at(table, index);
  __global cursor *at = (__global cursor *)cursors + own->cursor;
  if (own->position >= 0) at->position = own->position, at->token = own->token, at->source = own->source;
  for (int draft = 0; GUESSES && draft < checked; draft++) at->drafts[draft] = table[own->guesses_at + at->position + 1 + draft];
  const int position = at->position, pages_at = step[HEADER_WORDS + 2 * lanes * count + first];
  at->pages_at = pages_at, at->draft_pages_at = HEAD ? pages_at : draft_step[HEADER_WORDS + 4 * lanes + 2 * index];
  if (index == 0) number_fences(step, sampling, table[FENCE_BASE], fences);
  for (int token = 0; token < count; token++) set_token(step, first + token, token ? at->drafts[token - 1] : at->token, position + token);
#if SAMPLES
  __global int *draws = sampling + HEADER_WORDS + first * SAMPLING_WORDS;
  for (int word = 0; word < 4; word++) at->settings[word] = draws[word];
  for (int token = 0; token < count; token++) set_noise(draws + token * SAMPLING_WORDS, own, position + token + 1);
#endif
#if RECURRENT
  __global int *pages = step + pages_at, *target = slot_word(pages, checked, checked);
  const int source = pages[-5] = at->source, kept = own->snapshot_tokens - position - 1;
  // Only the target may overwrite the source.
  for (int token = 0; token < checked; token++)
    if (*slot_word(pages, token, checked) == source) *slot_word(pages, token, checked) = *target, *target = source;
  if (kept >= 0 && kept < count) *slot_word(pages, kept, checked) = own->snapshot;
#endif
}

// After the check: accepts drafts, moves the cursor, and lays out the drafter's first pass.
KERNEL accept_drafts(ROUND_ARGUMENTS) {
  const int index = group_id(0) * GROUP_SIZE + local_id();
  await_previous();
  if (index >= lane_count(table)) return;
  const int checked = checked_drafts(table), count = checked + 1, lanes = lane_count(table), first = index * count;
  __global lane *own = lane_at(table, index);
  __global cursor *at = (__global cursor *)cursors + own->cursor;
  __global int *tokens = (__global int *)(own + 1);
  for (int token = 0; token < count; token++) tokens[token] = (int)sampled[(first + token) * sampled_pitch];
  int accepted = 0;
  while (accepted < checked && tokens[accepted] == at->drafts[accepted]) accepted++;
  if (own->accepts >= 0) accepted = own->accepts;
  const int position = at->position, before = accepted ? at->drafts[accepted - 1] : at->token;
  own->accepted = accepted, own->state = at->source = RECURRENT ? *slot_word(step + at->pages_at, accepted, checked) : -1;
  at->position = position + accepted + 1, at->token = MOST(tokens[accepted], 0), at->made = 0;
  if (index == 0) number_fences(draft_step, draft_sampling, (uint)sampling[FENCE_BASE] + fences, fences);

  if (HEAD) {
    // Each of the model's rows goes with the token after it.
    for (int token = 0; token < count; token++) set_token(draft_step, first + token, MOST(tokens[token], 0), position + token);
    lay_out_pass(draft_step, draft_sampling, own, at, index, lanes, count, new_drafts(table) ? accepted : -1, -1);
  } else if (new_drafts(table)) {
    // A draft model has not read its own last draft, so it may be two tokens behind.
    set_token(draft_step, 2 * index, before, at->position - 1);
    set_token(draft_step, 2 * index + 1, at->token, at->position);
    lay_out_pass(draft_step, draft_sampling, own, at, index, lanes, 2, 1, -1);
  }
}

// After a pass of the drafter: keeps its draft, and lays out the pass that would read it.
KERNEL extend_drafts(ROUND_ARGUMENTS) {
  const int index = group_id(0) * GROUP_SIZE + local_id();
  await_previous();
  if (index >= lane_count(table)) return;
  __global const lane *own = lane_at(table, index);
  __global cursor *at = (__global cursor *)cursors + own->cursor;
  const int id = as_id(sampled[index * sampled_pitch], vocab), made = at->made + 1;
  at->drafts[made - 1] = id, at->made = made;
  if (index == 0) number_fences(draft_step, draft_sampling, (uint)draft_sampling[FENCE_BASE] + fences, fences);
  // A head's position is that of its hidden state, which it takes from the row of its last pass.
  set_token(draft_step, index, id, HEAD ? at->position - 1 + HEAD_HAS_KV * made : at->position + made);
  lay_out_pass(draft_step, draft_sampling, own, at, index, lane_count(table), 1, 0, HEAD ? index : -1);
}
