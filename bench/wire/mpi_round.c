// Prints the seconds of N all-reduces of one float64. scripts/bench compiles it with mpicc.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const int rounds = argc == 2 ? atoi(argv[1]) : 0;
  double start = MPI_Wtime();
  // As many again come first, to open the connections and warm up.
  for (int round = -rounds; round < rounds; ++round) {
    if (round == 0) start = MPI_Wtime();
    double value = rank + round;
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    if (value != size * (round + (size - 1) / 2.0)) {
      fprintf(stderr, "round %d gave a sum of %g\n", round, value);
      MPI_Abort(MPI_COMM_WORLD, 1);
    }
  }
  if (rank == 0) printf("%.9g\n", MPI_Wtime() - start);
  MPI_Finalize();
  return 0;
}
