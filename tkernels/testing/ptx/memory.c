/* Checks each access to global and shared memory: bounds, alignment, initialisation and races. */
#include "machine.h"

#define SEVERAL ALL /* in Accessors.program */

static const char *const VERBS[] = {"load", "store", "atomic", "load"};

/* Whether nothing orders this warp's access after those of `earlier`: they are of another
   program, or of another warp since the last barrier. Shared memory is reused by later programs. */
static int is_unordered(const Warp *w, Accessors earlier, int is_global) {
  if (earlier.program != w->program->number + 1) return earlier.program && is_global;
  return earlier.barriers == w->program->barriers && earlier.warps & ~(1u << w->number);
}

static void note(Accessors *a, const Warp *w, int keeps_other_programs) {
  Accessors me = {w->program->number + 1, w->program->barriers, 1u << w->number};
  if (a->program == me.program && a->barriers == me.barriers) me.warps |= a->warps;
  if (keeps_other_programs && a->program && a->program != me.program) me.program = SEVERAL;
  *a = me;
}

/* Two unordered accesses to an element race, unless both are loads or both are atomics.
   A store of the value already there races with nothing: Triton has several warps store one
   scalar. Each of those warps may then load it back. */
static void check_races(Warp *w, Shadow *s, enum Access how, int changes, const char *name) {
  int is_global = name != NULL;
  for (enum Access earlier = LOAD; earlier <= ATOMIC; earlier++) {
    Accessors others = s->by[earlier];
    if (how == STORE ? !changes : how == earlier) continue;
    if (how != STORE && earlier == STORE && others.warps >> w->number & 1) others.warps = 0;
    if (is_unordered(w, others, is_global))
      fail(w, FAULT, "race: %s after another %s's %s, in %s", VERBS[how],
           others.program == w->program->number + 1 ? "warp" : "program", VERBS[earlier],
           is_global ? name : "shared memory");
  }
  if (changes) s->by[STORE].program = 0;
  note(&s->by[how], w, is_global && how != STORE);
}

void ptx_shared_access(Warp *w, const Instruction *i, u32 lanes, enum Access how, int size, u8 **p,
                   Vector *data) {
  EACH_LANE {
    u64 at = (u32)(R(i->n_outputs)[l] + i->offset - SHARED_BASE);
    if (at + size > w->launch->shared_bytes)
      fail(w, OUT_OF_BOUNDS, "%s out of bounds, at byte %d of shared memory", VERBS[how], (int)at);
    if (at % size) fail(w, FAULT, "misaligned %s of %d bytes, in shared memory", VERBS[how], size);
    p[l] = w->program->shared + at;
    for (int k = 0; k < size && how != VOLATILE_LOAD; k++)
      check_races(w, w->program->shadow + at + k, how, data && data[l][k] != p[l][k], NULL);
    if (data) memcpy(p[l], data[l], size);
  }
}

/* The number of the element at `offset`, or -1 unless it and the `n - 1` after it all exist. */
static s64 locate(const Region *r, s64 offset, u64 n) {
  if (!r->offsets) return offset >= 0 && offset + n <= r->size ? offset : -1;
  u64 low = 0, high = r->size;
  while (low < high) {
    u64 middle = (low + high) / 2;
    if (r->offsets[middle] < offset) low = middle + 1;
    else high = middle;
  }
  return low + n <= r->size && r->offsets[low + n - 1] == offset + (s64)n - 1 ? (s64)low : -1;
}

/* One lane's access, which returns the host address. */
static u8 *check_global(Warp *w, u64 pointer, enum Access how, int size, const u8 *data) {
  Launch *launch = w->launch;
  u64 number = (pointer >> 48) - 1;
  if (number >= launch->n_regions || !launch->regions[number].name)
    fail(w, OUT_OF_BOUNDS, "%s out of bounds, far from any tensor", VERBS[how]);
  const Region *r = launch->regions + number;
  u8 *p = (u8 *)UNTAGGED(pointer);
  int shift = __builtin_ctz(r->itemsize), n = MAX(size >> shift, 1), step = MIN(size, 1 << shift);
  s64 offset = (s64)((u64)p - r->base) >> shift, first = locate(r, offset, n);
  if (first < 0)
    fail(w, OUT_OF_BOUNDS, "%s out of bounds, at offset %lld of %s", VERBS[how], (long long)offset,
         r->name);
  if (pointer & (size - 1))
    fail(w, FAULT, "misaligned %s of %d bytes, in %s", VERBS[how], size, r->name);
  if (!r->unwritten) {
    if (how == STORE || how == ATOMIC) fail(w, FAULT, "%s to %s, which is an input", VERBS[how], r->name);
    return p;
  }
  for (int k = 0; k < n; k++) {
    u8 *unwritten = r->unwritten + first + k;
    if (*unwritten && how != STORE)
      fail(w, FAULT, "%s reads an element of %s that was never written", VERBS[how], r->name);
    int changes = data && memcmp(p + k * step, data + k * step, step);
    if (how != VOLATILE_LOAD) check_races(w, r->shadow + first + k, how, changes, r->name);
    *unwritten = 0;
  }
  if (how == ATOMIC) {
    u32 count = ++r->shadow[first].atomics;
    launch->atomics++, launch->hottest = MAX(launch->hottest, count);
    Span *span = r->spans + ((u64)p / 32 - r->base / 32);
    u32 program = w->program->number + 1;
    *span = (Span){span->first ? MIN(span->first, program) : program, MAX(span->last, program)};
  }
  return p;
}

void ptx_global_access(Warp *w, const Instruction *i, u32 lanes, enum Access how, int size, u8 **p,
                   Vector *data) {
  u64 sectors[32], n_sectors = 0;
  EACH_LANE {
    p[l] = check_global(w, R(i->n_outputs)[l] + i->offset, how, size, data ? data[l] : NULL);
    u64 sector = (u64)p[l] / 32, k = n_sectors;
    while (k && sectors[k - 1] != sector) k--;
    if (!k) sectors[n_sectors++] = sector;
  }
  if (how == STORE) {
    EACH_LANE memcpy(p[l], data[l], size);
    EACH_LANE if (memcmp(p[l], data[l], size))
      fail(w, FAULT, "race: two lanes of one store write different values to an element");
    w->launch->sectors_written += n_sectors;
  } else if (how != ATOMIC) {
    w->launch->sectors_read += n_sectors;
  }
}
