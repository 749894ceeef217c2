# A boot sector that loads the rest of its disk, turns on 64 bits and AVX-512, and calls main.
    .section .boot, "ax"
    .code16
    cli
    ljmp $0, $real
real:
    xor %ax, %ax
    mov %ax, %ds
    mov %ax, %ss
    mov $0x7C00, %sp
    mov $request, %si
    mov $0x42, %ah
    int $0x13
    movl $0x2003, 0x1000        # Three page tables map the first 2 MiB to themselves.
    movl $0x3003, 0x2000
    movl $0x83, 0x3000
    mov $0x1000, %eax
    mov %eax, %cr3
    mov $0x40620, %eax          # large addresses, SSE and XSAVE
    mov %eax, %cr4
    mov $0xC0000080, %ecx       # long mode
    rdmsr
    or $0x100, %eax
    wrmsr
    lgdt table
    mov $0x80000003, %eax       # paging and protection
    mov %eax, %cr0
    ljmp $8, $long

    .code64
long:
    mov $0x90000, %esp
    xor %ecx, %ecx
    xor %edx, %edx
    mov $0xE7, %eax             # the registers of AVX-512
    xsetbv
    call main
    mov $0x8900, %dx
    mov $goodbye, %esi
    mov $8, %ecx
    rep outsb

request: .word 16, 127, 0, 0x7E0
    .quad 1
segments: .quad 0, 0x00209A0000000000
table: .word 15
    .long segments
goodbye: .ascii "Shutdown"
    .org 510
    .word 0xAA55
