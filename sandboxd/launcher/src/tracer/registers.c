/* A stopped thread's registers, on x86-64 and aarch64. */

#include "tracer.h"

/* False if it has died. A thread of another architecture is killed, as the filter would. */
bool get_registers(pid_t thread, struct registers *registers) {
    struct iovec data = {&registers->all, sizeof registers->all};
    if (!ptrace(PTRACE_GETREGSET, thread, NT_PRSTATUS, &data) &&
        data.iov_len == sizeof registers->all)
        return true;
    kill(thread, SIGKILL);
    return false;
}

/* Left as it was, a syscall would go on unjudged. With the tracer, every thread ends. */
static void set(pid_t thread, long which, struct iovec data) {
    if (ptrace(PTRACE_SETREGSET, thread, which, &data) && errno != ESRCH) must(-1, "ptrace");
}

void set_registers(pid_t thread, struct registers *registers) {
    set(thread, NT_PRSTATUS, (struct iovec){&registers->all, sizeof registers->all});
}

#ifdef __x86_64__

uint64_t *argument(struct registers *registers, int index) {
    struct user_regs_struct *all = &registers->all;
    return (uint64_t *[]){&all->rdi, &all->rsi, &all->rdx, &all->r10, &all->r8, &all->r9}[index];
}

uint64_t *result(struct registers *registers) { return &registers->all.rax; }
uint64_t *stack_pointer(struct registers *registers) { return &registers->all.rsp; }
long syscall_number(const struct registers *registers) { return (int)registers->all.orig_rax; }

void skip_syscall(pid_t thread, struct registers *registers, long value) {
    registers->all.orig_rax = -1;
    *result(registers) = value;
    set_registers(thread, registers);
}

#else

uint64_t *argument(struct registers *registers, int index) {
    return (uint64_t *)&registers->all.regs[index];
}
uint64_t *result(struct registers *registers) { return argument(registers, 0); }
uint64_t *stack_pointer(struct registers *registers) { return (uint64_t *)&registers->all.sp; }
long syscall_number(const struct registers *registers) { return (int)registers->all.regs[8]; }

void skip_syscall(pid_t thread, struct registers *registers, long value) {
    set(thread, NT_ARM_SYSTEM_CALL, (struct iovec){&(int){-1}, sizeof(int)});
    *result(registers) = value;
    set_registers(thread, registers);
}

#endif
