/* Calls a strip on the bytes of the file "given", and prints its sums in hexadecimal. */
int putchar(int);
void kernel(char **, long *, long, char *, long, long, long, int *, long, _Bool, char *, long);
extern char given[];
__asm__(".data\n.balign 64\ngiven: .incbin \"given\"\n.text");

#ifdef __x86_64__
int putchar(int x) {
    __asm__ volatile("outb %b0, $0xE9" : : "a"(x));
    return x;
}
#endif

int main(void) {
    char *rows[ROWS], *b = given + ROWS * ROW_BYTES;
    long offsets[STEPS];
    int sums[ROWS * PANELS * WIDTH];
    for (int row = 0; row < ROWS; row++) rows[row] = given + row * ROW_BYTES;
    for (int step = 0; step < STEPS; step++) offsets[step] = step * DEPTH;
    long stride = WORDS * WIDTH;
    kernel(rows, offsets, STEPS, b, stride, STEPS * stride, PANELS, sums, PANELS * WIDTH, 0, b, 0);
    putchar('{');
    for (unsigned at = 0; at < 2 * sizeof sums; at++)
        putchar("0123456789abcdef"[((char *)sums)[at / 2] >> (at % 2 ? 0 : 4) & 15]);
    putchar('}');
    return 0;
}
