//! Collections of jobs: those that are ready, and those that wait for a lease.

use std::{collections::VecDeque, time::Instant};

use super::job::{Job, JobClass};

/// The jobs that are ready for one slot, served round-robin by class and in order within a class.
#[derive(Default)]
pub(super) struct JobQueue {
    queues: [VecDeque<Job>; JobClass::ALL.len()],
    next_class_index: usize,
}

impl JobQueue {
    pub fn len(&self) -> usize {
        self.queues.iter().map(VecDeque::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn has_class(&self, class: JobClass) -> bool {
        !self.queues[class as usize].is_empty()
    }

    pub fn push_back(&mut self, job: Job) {
        self.queues[job.class as usize].push_back(job);
    }

    pub fn push_front(&mut self, job: Job) {
        self.queues[job.class as usize].push_front(job);
    }

    pub fn pop_front(&mut self) -> Option<Job> {
        self.pop_front_if(|_| true)
    }

    /// Removes the first job of the next class whose first job matches `predicate`.
    pub fn pop_front_if(&mut self, predicate: impl Fn(&Job) -> bool) -> Option<Job> {
        (0..self.queues.len()).find_map(|_| {
            let index = self.next_class_index;
            self.next_class_index = (index + 1) % self.queues.len();
            self.queues[index].pop_front_if(|job| predicate(job))
        })
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Job> {
        self.queues.iter_mut().flat_map(|queue| queue.drain(..))
    }
}

/// Jobs that wait for one lease.
#[derive(Default)]
pub(super) struct WaitingJobs {
    jobs: Vec<Job>,
    min_deadline: Option<Instant>,
}

impl WaitingJobs {
    /// The earliest lock deadline, unless there is no job.
    pub fn get_min_deadline(&self) -> Option<Instant> {
        self.min_deadline
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn push(&mut self, job: Job) {
        self.min_deadline = self.min_deadline.into_iter().chain([job.get_lock_deadline()]).min();
        self.jobs.push(job);
    }

    pub fn extract_if(&mut self, predicate: impl FnMut(&mut Job) -> bool) -> Vec<Job> {
        let extracted = self.jobs.extract_if(.., predicate).collect();
        self.min_deadline = self.jobs.iter().map(|job| job.get_lock_deadline()).min();
        extracted
    }
}
