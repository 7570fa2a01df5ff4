/* Carries out the AMX instructions that a CPU refuses, from their machine code, as Intel's manual defines them. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

static __thread struct { uint8_t palette, start, reserved[14]; uint16_t bytes[16]; uint8_t rows[16]; } shapes;
static __thread union { uint8_t bytes[16][64]; uint16_t halves[16][32]; float floats[16][16]; } tiles[8];
static const int GENERAL[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
enum { NO_PREFIX = 0, F3 = 2, F2 = 3 };
long num_products;

static float widened(uint16_t half) { return (union { uint32_t bits; float value; }){(uint32_t)half << 16}.value; }

static void multiply(int c, int a, int b) {
    int depth = shapes.bytes[a] / 4, fits = shapes.rows[c] == shapes.rows[a] && shapes.bytes[c] == shapes.bytes[b];
    if (!fits || depth != shapes.rows[b] || !shapes.rows[c] || a == b || a == c || b == c) abort();
    for (int m = 0; m < shapes.rows[c]; m++)
        for (int n = 0; n < shapes.bytes[c] / 4; n++)
            for (int k = 0; k < 2 * depth; k++)
                tiles[c].floats[m][n] += widened(tiles[a].halves[m][k]) * widened(tiles[b].halves[k / 2][2 * n + k % 2]);
    __atomic_add_fetch(&num_products, 1, __ATOMIC_RELAXED);
}

static void emulate(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    uint8_t *code = (uint8_t *)registers[REG_RIP], *next = code + 5, *address = 0;
    if (code[0] != 0xC4 || (code[1] & 31) != 2) abort();
    int prefix = code[2] & 3, opcode = code[3], mode = code[4] >> 6, tile = code[4] >> 3 & 7, base = code[4] & 7;
    long stride = 0;
    if (mode != 3) {
        if (base == 4) {
            int index = (*next >> 3 & 7) + (code[1] & 64 ? 0 : 8);
            stride = index == 4 ? 0 : registers[GENERAL[index]] << (*next >> 6);
            base = *next++ & 7;
        }
        address = (uint8_t *)registers[GENERAL[base + (code[1] & 32 ? 0 : 8)]];
        if (mode == 1) address += (int8_t)*next++;
    }
    if (opcode == 0x49 && prefix == NO_PREFIX) {
        memset(tiles, 0, sizeof tiles);
        mode == 3 ? memset(&shapes, 0, sizeof shapes) : memcpy(&shapes, address, sizeof shapes);
        for (int each = 0; each < 16; each++)
            if (shapes.rows[each] > 16 || shapes.bytes[each] > 64 || !shapes.rows[each] != !shapes.bytes[each]) abort();
    } else if (shapes.palette != 1) {
        abort();
    } else if (opcode == 0x4B && (prefix == F2 || prefix == F3)) {
        for (int row = 0; row < shapes.rows[tile]; row++, address += stride) {
            uint8_t *own = tiles[tile].bytes[row];
            memcpy(prefix == F2 ? own : address, prefix == F2 ? address : own, shapes.bytes[tile]);
        }
    } else if (opcode == 0x5C && prefix == F3) {
        multiply(tile, base, ~code[2] >> 3 & 15);
    } else {
        abort();
    }
    registers[REG_RIP] = (greg_t)next;
}

void install(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, 0); }
