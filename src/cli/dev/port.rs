//! Loopback ports that stay reserved while a server starts, exits and restarts.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    ops::Range,
};

use tokio::net::TcpSocket;

/// Below the ephemeral range, which the kernel uses for outgoing connections and for binds to port 0.
const RANGE: Range<u16> = 12_000..32_000;

/// A free TCP port. A bound UDP socket with the same number reserves it against launchers in any process,
/// and the kernel releases that socket when this process exits.
#[derive(Debug)]
pub struct Port {
    address: SocketAddr,
    _reservation: UdpSocket,
}

impl Port {
    pub fn reserve() -> io::Result<Self> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            match Self::try_reserve((Ipv4Addr::LOCALHOST, rand::random_range(RANGE)).into()) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && attempts < 1000 => {}
                result => return result,
            }
        }
    }

    fn try_reserve(address: SocketAddr) -> io::Result<Self> {
        let reservation = UdpSocket::bind(address)?;
        // Bind without listening, so that a copy inherited between fork and exec cannot block the server's
        // bind.
        let tcp_socket = TcpSocket::new_v4()?;
        tcp_socket.set_reuseaddr(true)?;
        tcp_socket.bind(address)?;
        Ok(Self { address, _reservation: reservation })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn number(&self) -> u16 {
        self.address.port()
    }
}
