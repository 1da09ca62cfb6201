//! A TCP or Unix listener.

use std::{
    fs::{self, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::Path,
};

use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};
use tokio_util::either::Either;

use crate::config::ListenAddress;

/// Many clients may connect at once, and a dropped SYN delays a client by a second.
const LISTEN_BACKLOG: u32 = 4096;

pub struct Listener {
    socket: Either<TcpListener, UnixListener>,
    /// The bound address, with port 0 resolved.
    pub address: ListenAddress,
}

impl Listener {
    pub async fn bind(address: &ListenAddress) -> io::Result<Self> {
        match address {
            ListenAddress::Tcp(address) => {
                let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                socket.set_reuseaddr(true)?;
                socket.bind(*address)?;
                let socket = socket.listen(LISTEN_BACKLOG)?;
                Ok(Self { address: ListenAddress::Tcp(socket.local_addr()?), socket: Either::Left(socket) })
            }
            ListenAddress::Unix(path) => {
                if is_stale_socket(path).await {
                    fs::remove_file(path)?;
                }
                let socket = UnixListener::bind(path)?;
                fs::set_permissions(path, Permissions::from_mode(0o660))?;
                Ok(Self { address: address.clone(), socket: Either::Right(socket) })
            }
        }
    }

    pub async fn accept(&self) -> io::Result<Either<TcpStream, UnixStream>> {
        Ok(match &self.socket {
            Either::Left(listener) => {
                let (stream, _) = listener.accept().await?;
                stream.set_nodelay(true)?;
                Either::Left(stream)
            }
            Either::Right(listener) => Either::Right(listener.accept().await?.0),
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let ListenAddress::Unix(path) = &self.address {
            _ = fs::remove_file(path);
        }
    }
}

/// Whether `path` is a socket file with no listener, as a killed sidecar leaves.
async fn is_stale_socket(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && UnixStream::connect(path).await.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}
