// Where a rank writes to each peer, and where it reads from each. inboxes.py lays out the table.

#define IS_ANY_SHARED 63
#define DETOURED 64
#define DETOUR_BYTES 65

// The peers that cannot write to this rank's own inbox, a bit for each, and how far from it their writes land.
typedef struct {
  ulong peers;
  long bytes;
} detour;

INLINE detour detour_of(__global const ulong *inboxes) {
  const detour found = {INBOXES ? inboxes[DETOURED] : 0, INBOXES ? (long)inboxes[DETOUR_BYTES] : 0};
  return found;
}

// What to add to an address in this rank's inbox, to find what `peer` has written there.
INLINE long distance_from(const detour around, const int peer) { return around.peers >> peer & 1 ? around.bytes : 0; }
