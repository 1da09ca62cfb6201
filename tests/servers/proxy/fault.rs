//! The faults that the proxy can inject, and their effect on a connection.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client to the server.
    Requests,
    Responses,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Closes the connection, and discards its buffered data.
    Cut,
    /// Delays each chunk that is forwarded in one direction.
    Delay(Direction, Duration),
    /// Buffers one direction's data and EOF until [`super::Proxy::heal`], which delivers them even if the
    /// sender has disconnected.
    Hold(Direction),
    /// Holds both directions, like a network partition.
    Blackhole,
    /// Forwards requests and discards responses. Healing closes the connection, because its stream has a gap.
    DropResponses,
    /// Holds the requests and closes the client's side, so that the client may retry while the originals are
    /// still undelivered. See [`super::Proxy::deliver_held_data`].
    HoldAndHalfClose,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum ForwardingMode {
    #[default]
    Pass,
    Delay(Duration),
    Hold,
    Discard,
}

/// The faults that apply to one connection.
#[derive(Clone, Copy, Default)]
pub(super) struct FaultState {
    /// Indexed by [`Direction`].
    pub modes: [ForwardingMode; 2],
    pub cut: bool,
    pub is_half_closed: bool,
}

impl FaultState {
    pub fn apply(&mut self, fault: Fault) {
        match fault {
            Fault::Cut => self.cut = true,
            Fault::Delay(direction, delay) => self.modes[direction as usize] = ForwardingMode::Delay(delay),
            Fault::Hold(direction) => self.hold(direction),
            Fault::Blackhole => [Direction::Requests, Direction::Responses]
                .into_iter()
                .for_each(|direction| self.hold(direction)),
            Fault::DropResponses => self.modes[Direction::Responses as usize] = ForwardingMode::Discard,
            Fault::HoldAndHalfClose => {
                self.hold(Direction::Requests);
                self.is_half_closed = true;
            }
        }
    }

    fn hold(&mut self, direction: Direction) {
        let mode = &mut self.modes[direction as usize];
        if *mode != ForwardingMode::Discard {
            *mode = ForwardingMode::Hold;
        }
    }

    pub fn heal(&mut self) {
        if self.modes.contains(&ForwardingMode::Discard) {
            self.cut = true;
        } else {
            self.modes = Default::default();
        }
    }
}
