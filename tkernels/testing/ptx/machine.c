/* Runs one launch. Each warp is a coroutine, whose lanes move together until they branch apart. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "machine.h"

/* semantics.Scheduling and semantics.Wait describe these. */
enum Scheduling { PLAIN, BRANCH, EXIT, BARRIER, COLLECTIVE, MASKED_COLLECTIVE, GIVES_WAY, ASSERT };
enum Wait { NO_WAIT, ROUND_TRIP, FENCE };
enum { THREAD_ID, LANE_ID, PROGRAM_X, PROGRAM_Y, PROGRAM_Z }; /* the first registers */
enum { POISON = 0xA5 }; /* what registers and shared memory hold at first */

static _Noreturn void fail(const Warp *w, enum Outcome outcome, const char *format, ...) {
  Launch *launch = w->launch;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(launch->fault, sizeof launch->fault, format, arguments);
  va_end(arguments);
  launch->fault_position = w->position, launch->fault_program = w->program->number;
  longjmp(*launch->escape, outcome);
}

/* The assembler may reorder instructions between fences, so there only operands make one wait.
   A move waits for nothing, since nearly all are removed: it passes its operand's depth on. */
static inline void extend_chain(Warp *w, const Instruction *i, u32 lanes) {
  u32 depth = i->guard < 0 ? w->fenced : MAX(w->fenced, w->depths[i->guard]);
  for (int k = i->n_outputs; k < i->n_operands; k++) depth = MAX(depth, w->depths[i->operands[k]]);
  if (i->cost) w->depth = MAX(w->depth, depth);
  if (i->wait == FENCE) w->fenced = w->depth;
  depth += i->wait == ROUND_TRIP;
  for (int k = 0; k < i->n_outputs && lanes; k++) {
    u32 *output = w->depths + i->operands[k];
    *output = i->guard < 0 ? depth : MAX(*output, depth); /* other lanes keep the old value */
  }
}

static void park(Warp *w, u32 lanes, int position) { EACH_LANE w->parked[l] = position; }

/* Of lanes that have parted, those at the lowest position run first, so that they meet again. */
static void regroup(Warp *w) {
  u32 lanes = w->live & ~w->held;
  if (!lanes) fail(w, FAULT, "divergence: the lanes of a warp wait at different instructions");
  w->position = INT32_MAX, w->active = 0;
  EACH_LANE w->position = MIN(w->position, w->parked[l]);
  lanes = w->live;
  EACH_LANE if (w->parked[l] == w->position) w->active |= 1u << l;
  w->held &= ~w->active;
}

static void arrive_at_barrier(Warp *w) {
  Program *p = w->program;
  Warp *end = p->warps + w->launch->warps;
  w->at_barrier = 1;
  if (++p->arrived < p->running) return;
  if (p->running < w->launch->warps) fail(w, FAULT, "divergence: a warp ended before a barrier");
  u64 slowest = 0;
  u32 deepest = 0;
  for (Warp *each = p->warps; each < end; each++) {
    if (each->position != w->position) fail(w, FAULT, "divergence: warps wait at different barriers");
    slowest = MAX(slowest, each->clock), deepest = MAX(deepest, each->depth);
  }
  for (Warp *each = p->warps; each < end; each++) {
    each->at_barrier = 0, each->position++, each->clock = slowest;
    each->depth = each->fenced = deepest + 1;
  }
  p->arrived = 0, p->barriers++;
}

static u32 guarded_lanes(const Warp *w, const Instruction *i) {
  if (i->guard < 0) return w->active;
  u32 set = 0;
  EVERY_LANE set |= (u32)(w->registers[i->guard][l] & 1) << l;
  return w->active & (i->negated ? ~set : set);
}

/* Runs a warp until it ends, waits at a barrier or gives way to another. */
static void advance(Warp *w) {
  Launch *launch = w->launch;
  for (;;) {
    const Instruction *i = launch->code + w->position;
    int is_collective = i->kind == COLLECTIVE || i->kind == MASKED_COLLECTIVE;
    if ((is_collective || i->kind == BARRIER) && w->active != w->live) {
      park(w, w->active, w->position), w->held |= w->active, regroup(w);
      continue;
    }
    if (i->kind == GIVES_WAY && launch->seed && (w->gave_way ^= 1)) return;
    u32 lanes = guarded_lanes(w, i);
    launch->issued[w->position] += i->cost, w->clock += i->cost;
    extend_chain(w, i, lanes);

    if (!lanes) {
    } else if (i->run) {
      if (is_collective && lanes != ALL) fail(w, FAULT, "divergence: a collective on part of a warp");
      if (i->kind == MASKED_COLLECTIVE)
        EVERY_LANE if ((u32)R(i->n_operands - 1)[l] != ALL) fail(w, FAULT, "a partial member mask");
      i->run(w, i, lanes);
    } else if (i->kind == BRANCH) {
      if (w->clock > launch->limit)
        fail(w, FAULT, "hang: a warp ran over %llu instructions", (unsigned long long)launch->limit);
      if (lanes == w->active) w->position = i->target - 1;
      else park(w, lanes, i->target), w->active &= ~lanes;
    } else if (i->kind == BARRIER) {
      if (lanes != w->live) fail(w, FAULT, "divergence: part of a warp skips a barrier");
      arrive_at_barrier(w);
      return;
    } else if (i->kind == ASSERT) {
      fail(w, ASSERTION, "%s", i->n_operands ? (char *)UNTAGGED(R(0)[__builtin_ctz(lanes)]) : "trap");
    } else { /* EXIT */
      w->active &= ~lanes, w->live &= ~lanes;
      if (!w->live) {
        if (w->program->arrived) fail(w, FAULT, "divergence: a warp ended before a barrier");
        w->program->running--, launch->longest = MAX(launch->longest, w->clock);
        launch->chain = MAX(launch->chain, w->depth);
        return;
      }
    }
    w->position++;
    if (w->active != w->live) park(w, w->active, w->position), regroup(w);
  }
}

static void start(Launch *launch, Program *p, u32 number) {
  p->number = number, p->barriers = p->arrived = 0, p->running = launch->warps;
  u32 x = number % launch->grid_x, y = number / launch->grid_x % launch->grid_y;
  u32 z = number / launch->grid_x / launch->grid_y;
  memset(p->shared, POISON, launch->shared_bytes);
  for (int k = 0; k < (int)launch->warps; k++) {
    Warp *w = p->warps + k;
    memset(w->depths, 0, launch->n_registers * sizeof *w->depths);
    *w = (Warp){w->registers, w->depths, launch, p, .number = k, .live = ALL, .active = ALL};
    EVERY_LANE {
      w->registers[THREAD_ID][l] = 32 * k + l;
      w->registers[LANE_ID][l] = l;
      w->registers[PROGRAM_X][l] = x, w->registers[PROGRAM_Y][l] = y, w->registers[PROGRAM_Z][l] = z;
    }
  }
}

/* A number below `n`, by Marsaglia's xorshift. */
static u64 draw(u64 *state, u64 n) {
  *state ^= *state << 13, *state ^= *state >> 7, *state ^= *state << 17;
  return (*state >> 11) % n;
}

/* As on a GPU, a few programs are resident at once, and a new one starts when one ends. */
static void schedule(Launch *launch, Program *resident, u32 *order) {
  u64 random = launch->seed * 0x9E3779B97F4A7C15 | 1, n_warps = launch->resident * launch->warps;
  for (u64 k = 0; k < launch->programs && launch->seed; k++) {
    u32 place = draw(&random, k + 1), number = order[k];
    order[k] = order[place], order[place] = number;
  }
  u64 started = 0, ended = 0;
  for (; started < launch->resident; started++) start(launch, resident + started, order[started]);
  for (u64 turn = 0; ended < launch->programs; turn++) {
    u64 k = launch->seed ? draw(&random, n_warps) : turn % n_warps;
    Program *p = resident + k / launch->warps;
    Warp *w = p->warps + k % launch->warps;
    if (!w->live || w->at_barrier) continue;
    advance(w);
    if (p->running) continue;
    ended++;
    if (started < launch->programs) start(launch, p, order[started++]);
  }
}

/* The caller provides the memory: in `order` the numbers of the programs to run, zeros for
   `resident` and `shadow`, and anything for the rest. */
const u64 ptx_program_bytes = sizeof(Program), ptx_shadow_bytes = sizeof(Shadow);

int ptx_run(Launch *launch, Program *resident, u32 *order, u64 (*registers)[32], u32 *depths,
            u8 *shared, Shadow *shadow) {
  for (u64 k = 0; k < launch->resident; k++) {
    resident[k].shared = shared + k * launch->shared_bytes;
    resident[k].shadow = shadow + k * launch->shared_bytes;
    for (u64 n = 0; n < launch->warps; n++, registers += launch->n_registers, depths += launch->n_registers) {
      resident[k].warps[n].registers = registers, resident[k].warps[n].depths = depths;
      memset(registers, POISON, launch->n_registers * sizeof *registers);
      for (u64 r = 0; r < launch->n_constants; r++) EVERY_LANE registers[r][l] = launch->constants[r];
    }
  }
  jmp_buf escape;
  launch->escape = &escape;
  int outcome = setjmp(escape);
  if (outcome == FINISHED) schedule(launch, resident, order);
  return outcome;
}
