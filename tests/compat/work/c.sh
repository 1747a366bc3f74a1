echo 'double half(double x) { return x / 2; }' >half.c
cat >main.c <<'EOF'
#include <math.h>
#include <pthread.h>
#include <stdio.h>
double half(double);
static void *work(void *x) { printf("%.3f\n", sqrt(half(*(double *)x))); return 0; }
int main(void) { double x = 4; pthread_t t; pthread_create(&t, 0, work, &x); return pthread_join(t, 0); }
EOF
cat >Makefile <<'EOF'
all: dynamic static
libhalf.so: half.c; $(CC) -shared -fPIC -o $@ $^
dynamic: main.o libhalf.so; $(CC) -o $@ main.o -L. -lhalf -lm -pthread -Wl,-rpath,'$$ORIGIN'
static: main.c half.c; $(CC) -O2 -flto -static -o $@ $^ -lm -pthread
EOF
make -sj2
./dynamic
./static
make -q && echo "up to date"
