// What mpirun, mpiexec and srun tell a process through its environment.
#pragma once

namespace palmette::distributed {

/// How many ranks a launcher has started, this process among them. It is 1 without a launcher, and also for a command
/// typed into the shell of `srun --pty`, which the step's other tasks do not run.
int launched_size();
/// How many of the launched ranks share this machine, where the launcher tells.
int launched_here();
/// An equal share, for each of those, of the cores that Slurm has granted or else of the machine's.
int cores_for_each_rank();

/// Takes Slurm's variables out of the environment. An mpirun that saw them would spread its ranks over the job's nodes.
void forget_slurm();

}  // namespace palmette::distributed
