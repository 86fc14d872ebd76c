/* What the scheduler, the memory checks and the generated instruction functions share.
   kernel.py mirrors Instruction, Region and Launch, in which every field is 8 bytes wide. */
#pragma once
#include <fenv.h>
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64;

typedef struct Warp Warp;
typedef struct Instruction Instruction;

/* A set of lanes, or of a program's warps, has a bit for each. */
#define ALL 0xffffffffu

struct Instruction {
  void (*run)(Warp *w, const Instruction *i, u32 lanes); /* NULL for control flow */
  s64 kind, guard /* a register, or -1 */, negated, target, offset, cost, wait, n_outputs, n_operands;
  s64 operands[17]; /* registers, outputs first */
};

enum Access { LOAD, STORE, ATOMIC, VOLATILE_LOAD };

/* Who has lately accessed an element: which warps of which program, after how many barriers. */
typedef struct { u32 program /* its number + 1; 0 for none */, barriers, warps; } Accessors;
typedef struct { Accessors by[ATOMIC + 1]; u32 atomics; } Shadow;

/* The lowest and the highest program, each as its number + 1, to send an atomic to a sector. */
typedef struct { u32 first, last; } Span;

/* One tensor. The top 16 bits of a pointer are the number of its region, plus 1. */
typedef struct {
  const char *name;
  u64 base, itemsize, size;
  const s64 *offsets; /* of each element, ascending; NULL if there are no gaps */
  u8 *unwritten;      /* a flag for each element; NULL if the tensor is read-only */
  Shadow *shadow;
  Span *spans;        /* for each sector; NULL if no atomic can reach the tensor */
} Region;
#define UNTAGGED(pointer) ((pointer) & ((1ull << 48) - 1))

typedef struct {
  const Instruction *code;
  const u64 *constants; /* the values of the first registers */
  Region *regions;
  u64 *issued; /* for each instruction, how often */
  u64 n_constants, n_registers, n_regions, programs, grid_x, grid_y, warps, shared_bytes;
  u64 seed /* 0 for none */, resident, limit;
  u64 longest, sectors_read, sectors_written, atomics, hottest, chain;
  u64 fault_position, fault_program;
  char fault[256];
  jmp_buf *escape;
} Launch;

typedef struct Program Program;

struct Warp {
  u64 (*registers)[32];
  u32 *depths; /* for each register, the longest chain of loads and barriers behind its value */
  Launch *launch;
  Program *program;
  u64 clock; /* instructions on the longest path to here */
  u32 depth;  /* the longest chain that any instruction so far has waited for */
  u32 fenced; /* that, at the last branch or barrier: no later instruction can start before it */
  int number, position, at_barrier, gave_way;
  u32 live;   /* the lanes that have not exited */
  u32 active; /* those at `position`; the others are parked elsewhere */
  u32 held;   /* those that wait for the rest of the warp at a barrier or a collective */
  int parked[32];
};

struct Program {
  u32 number, barriers, running /* warps */, arrived /* at the next barrier */;
  u8 *shared;
  Shadow *shadow;
  Warp warps[32];
};

/* Shared memory starts here, so that a null address is out of bounds. */
#define SHARED_BASE 1024

enum Outcome { FINISHED, FAULT, OUT_OF_BOUNDS, ASSERTION };
static _Noreturn void fail(const Warp *w, enum Outcome outcome, const char *format, ...);

/* Both check an access of `size` bytes by each lane, and leave its host address in `p`.
   A store passes `data`, and is carried out. */
typedef u8 Vector[32];
void ptx_global_access(Warp *, const Instruction *, u32 lanes, enum Access, int size, u8 **p, Vector *data);
void ptx_shared_access(Warp *, const Instruction *, u32 lanes, enum Access, int size, u8 **p, Vector *data);

/* These expect `w`, `i` and `lanes` in scope, and name the lane `l`. */
#define R(k) w->registers[i->operands[k]]
#define EACH_LANE for (u32 left = lanes, l; left && (l = __builtin_ctz(left), 1); left &= left - 1)
#define EVERY_LANE for (int l = 0; l < 32; l++)
#define LANEWISE(...) \
  if (lanes == ALL) { _Pragma("GCC ivdep") EVERY_LANE { __VA_ARGS__; } } \
  else EACH_LANE { __VA_ARGS__; }

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
