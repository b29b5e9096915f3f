# What Python calls to run REINFORCE and the actor–critic.
#
# Needs actor_critic.pxi, episodes.pxi, learning.pxi, random.pxi, tape.pxi.

cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from fastpg._kernels.common.memory cimport Memory, data
from fastpg._kernels.common.rows cimport rows_of
from fastpg._kernels.common.simd cimport index
from fastpg._kernels.common.softmax cimport policy_of
from fastpg._kernels.common.threads cimport (
    Interrupt, Task, raise_if_stopped, run_tasks, start_listening,
)

import numpy as np


cdef class Learner:
    """A model and a policy class, ready for runs that learn. Threads may share it."""

    cdef LearnModel learn_model
    cdef Memory memory

    def __init__(self, model, table, index limit, double gamma, double entropy):
        cdef Memory memory = Memory()
        self.memory = memory
        self.learn_model = LearnModel(
            policy_of(memory, table), rows_of(memory, model.observation_matrix),
            rows_of(memory, model.outcomes),
            alias_of(memory, model.observation_matrix.start, model.observation_matrix.value),
            alias_of(memory, model.outcomes.start, model.outcomes.value),
            start_alias(memory, model.start, model.ragged),
            <double*>memory.hold(model.outcome_rewards),
            model.n, limit, gamma, entropy, model.noisy, model.ragged,
        )

    cdef run(self, Task task, LearnJob* job, thetas, seeds, step_sizes, record_at, index workers):
        cdef Interrupt interrupt
        snapshots = np.zeros((len(thetas), len(record_at), self.learn_model.policy.size))
        job.learn_model, job.runs, job.failed = &self.learn_model, len(thetas), False
        job.theta, job.seeds = <double*>data(thetas), <uint64_t*>data(seeds, cnp.NPY_UINT64)
        job.step_sizes, job.steps = <double*>data(step_sizes), len(step_sizes)
        job.record_at, job.records = <int64_t*>data(record_at, cnp.NPY_INT64), len(record_at)
        job.snapshots = <double*>data(snapshots)
        start_listening(&interrupt)
        with nogil:
            run_tasks(task, job, (job.runs + job.group - 1) // job.group, workers, &interrupt)
        raise_if_stopped(&interrupt)
        if job.failed:
            raise MemoryError
        return snapshots

    def reinforce(
        self, thetas, seeds, step_sizes, record_at, index workers,
        rule, index episodes, index group, index most, bint lazily, endless,
    ):
        """Update the padded `thetas`, and one seed for each `group` of them, in place.

        The rule's baseline may hold each run's states in turn.
        A run whose update passes `most` steps stops, and `endless` gets that update's number.
        Returns theta at the recorded steps.
        """
        cdef LearnJob job
        cdef Memory memory = Memory()
        job.rule = rule_of(memory, rule, self.learn_model.limit)
        job.episodes, job.group, job.most, job.lazily = episodes, group, most, lazily
        job.endless = <int64_t*>data(endless, cnp.NPY_INT64)
        has_own_tables = rule.uses_returns and job.rule.table_width > self.learn_model.n
        job.keys = self.learn_model.n if has_own_tables else 0
        return self.run(reinforce_task, &job, thetas, seeds, step_sizes, record_at, workers)

    def actor_critic(
        self, thetas, seeds, step_sizes, record_at, index workers,
        features, critic_step_sizes, critics, memories, bint average,
    ):
        """As `reinforce`, with the padded `critics` and the runs' `memories` updated too."""
        cdef LearnJob job
        cdef Memory memory = Memory()
        job.critic_features, job.critic_size = rows_of(memory, features), critics.shape[1]
        job.critic_step_sizes, job.critic = <double*>data(critic_step_sizes), <double*>data(critics)
        job.memory, job.average = <double*>data(memories), average
        job.group = min((len(thetas) - 1) // workers + 1, MOST_ACTORS)  # it changes no result
        return self.run(actor_critic_task, &job, thetas, seeds, step_sizes, record_at, workers)
