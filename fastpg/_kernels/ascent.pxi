# Exact ascent, plain or natural, as independent runs in lanes.

cdef struct AscentJob:
    BatchJob batch
    double* theta  # (runs, size), updated in place
    const double* step_sizes
    const int64_t* record_at  # increasing step numbers
    double* objectives  # (runs, records)
    int64_t* taken  # the steps that each run took
    double* report  # each run's worst
    index steps, records
    double tolerance  # negative for none
    bint natural


cdef void add_natural_step(const Model* m, Work* w, real* theta, real size) noexcept nogil:
    """For a table of logits, F⁺·∇J is the advantage, centred, in each state that is visited."""
    cdef index s, a, A = m.actions
    cdef const double* available
    cdef const real* advantage
    cdef real mean, step, zero = constant(theta, 0)
    cdef double count
    for s in range(m.n):
        advantage, available = <real*>w.advantage + s * A, mask_of(&m.policy, m.observation_matrix.column[s])
        mean, count, step = zero, 0, size
        if m.horizon or m.gamma == 0:
            step = if_equal((<real*>w.d)[s], zero, zero, size)
        for a in range(A):
            mean += advantage[a]
            count += available == NULL or available[a] != 0
        mean = mean * (1 / count)
        for a in range(A):
            if available == NULL or available[a]:
                theta[m.observation_matrix.column[s] * A + a] += step * (advantage[a] - mean)


cdef void ascend_group(
    const AscentJob* job, Work* w, real* theta, Work* narrow, index first, index count, Interrupt* interrupt
) noexcept nogil:
    cdef const Model* m = job.batch.m
    cdef index t, lane, record = 0, running = count, step = lane_count(theta), size = m.policy.size
    cdef real active = constant(theta, 1)
    cdef double* report
    cdef double* worst
    load_group(job.theta + first * size, count, size, theta)
    for t in range(job.steps):
        evaluate_group(m, w, theta, count, ADVANTAGE if job.natural else GRADIENT, narrow, interrupt)
        if stopped(interrupt, m.outcomes.start[m.n * m.actions] * 4 + 1000):
            return
        for lane in range(count):
            if not lane_at(&active, lane)[0]:
                continue
            report, worst = w.report + lane, job.report + (first + lane) * <int>FIELDS
            if report[<int>STATUS * step] > worst[<int>STATUS]:
                copy_lane(report, step, worst, 1, <int>FIELDS)
            if record < job.records and job.record_at[record] == t:
                job.objectives[(first + lane) * job.records + record] = report[
                    <int>OBJECTIVE * step
                ]
            if (
                report[<int>STATUS * step] >= <int>NOT_FINITE
                or report[<int>GRADIENT_SIZE * step] <= job.tolerance
            ):
                lane_at(&active, lane)[0], running = 0, running - 1
            else:
                job.taken[first + lane] = t + 1
        record += record < job.records and job.record_at[record] == t
        if running == 0:
            break
        if job.natural:
            add_natural_step(m, w, theta, active * job.step_sizes[t])
        else:
            axpy(<real>(active * job.step_sizes[t]), <real*>w.gradient, theta, padded(size))
    store_group(theta, count, size, job.theta + first * size)


cdef void ascent_task(void* argument, index task, index worker, Interrupt* interrupt) noexcept nogil:
    cdef AscentJob* job = <AscentJob*>argument
    cdef index first = task * job.batch.chunk, count = min(job.batch.chunk, job.batch.runs - first)
    cdef Work* narrow = job.batch.narrow[worker]
    cdef Work* wide = job.batch.wide[worker]
    if wide:
        ascend_group(job, wide, <lanes*>wide.theta, narrow, first, count, interrupt)
    else:
        ascend_group(job, narrow, narrow.theta, narrow, first, count, interrupt)
