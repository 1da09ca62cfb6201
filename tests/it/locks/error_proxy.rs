//! A proxy that parses ZooKeeper's protocol and makes selected requests fail, as other server versions do.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

pub mod opcode {
    pub const EXISTS: i32 = 3;
    pub const GET_DATA: i32 = 4;
    pub const MULTI: i32 = 14;
    pub const CREATE2: i32 = 15;
    pub const MULTI_READ: i32 = 22;
}

pub mod error_code {
    pub const MARSHALLING_ERROR: i32 = -5;
    pub const UNIMPLEMENTED: i32 = -6;
    pub const BAD_ARGUMENTS: i32 = -8;
    pub const THROTTLED: i32 = -127;
}

pub struct ProxiedRequest<'a> {
    pub opcode: i32,
    body: &'a [u8],
}

impl ProxiedRequest<'_> {
    pub fn contains_text(&self, text: &str) -> bool {
        self.body.windows(text.len()).any(|window| window == text.as_bytes())
    }

    /// Returns 0 for a request that is not a `multiRead`.
    pub fn count_read_ops(&self) -> usize {
        // An operation is a header (type, done, error: 9 bytes), a path with its length, and a watch flag.
        let (mut offset, mut op_count) = (0, 0);
        while self.opcode == opcode::MULTI_READ && self.body[offset + 4] == 0 {
            offset += 9 + 4 + read_i32(self.body, offset + 9) as usize + 1;
            op_count += 1;
        }
        op_count
    }
}

/// Returns the error code for a request, or `None` to forward it.
type Rule = Box<dyn Fn(&ProxiedRequest) -> Option<i32> + Send>;

struct State {
    rule: Mutex<Rule>,
    session_count: AtomicUsize,
    rejected_count: AtomicUsize,
}

pub struct ErrorProxy {
    pub address: SocketAddr,
    state: Arc<State>,
    _acceptor: AbortOnDropHandle<()>,
}

impl ErrorProxy {
    pub async fn start(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let state = Arc::new(State {
            rule: Mutex::new(Box::new(|_| None)),
            session_count: AtomicUsize::new(0),
            rejected_count: AtomicUsize::new(0),
        });
        let shared_state = state.clone();
        let acceptor = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(forward_connection(client, target, shared_state.clone()));
            }
        });
        Self { address, state, _acceptor: AbortOnDropHandle::new(acceptor) }
    }

    pub fn set_rule(&self, rule: impl Fn(&ProxiedRequest) -> Option<i32> + Send + 'static) {
        *self.state.rule.lock().unwrap() = Box::new(rule);
    }

    pub fn get_session_count(&self) -> usize {
        self.state.session_count.load(SeqCst)
    }

    pub fn get_rejected_count(&self) -> usize {
        self.state.rejected_count.load(SeqCst)
    }
}

async fn forward_connection(mut client: TcpStream, target: SocketAddr, state: Arc<State>) -> io::Result<!> {
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let connect_request = read_frame(&mut client).await?;
    let is_new_session = connect_request[16..24] == [0; 8];
    state.session_count.fetch_add(is_new_session.into(), SeqCst);
    write_frame(&mut server, &connect_request).await?;
    write_frame(&mut client, &read_frame(&mut server).await?).await?;

    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let errors_by_xid = Mutex::new(HashMap::new());
    let forward_requests = async {
        loop {
            let mut frame = read_frame(&mut from_client).await?;
            let error = state.rule.lock().unwrap()(&ProxiedRequest {
                opcode: read_i32(&frame, 4),
                body: &frame[8..],
            });
            if let Some(error) = error {
                state.rejected_count.fetch_add(1, SeqCst);
                errors_by_xid.lock().unwrap().insert(read_i32(&frame, 0), error);
                // The server gets `exists("/")` instead, which keeps the responses in order.
                frame = [&frame[..4], &opcode::EXISTS.to_be_bytes(), &1i32.to_be_bytes(), b"/\0"].concat();
            }
            write_frame(&mut to_server, &frame).await?;
        }
    };
    let forward_responses = async {
        loop {
            let mut frame = read_frame(&mut from_server).await?;
            if let Some(error) = errors_by_xid.lock().unwrap().remove(&read_i32(&frame, 0)) {
                // The header is the xid, the zxid and the error code.
                frame = [&frame[..12], &error.to_be_bytes()].concat();
            }
            write_frame(&mut to_client, &frame).await?;
        }
    };
    tokio::select! {
        result = forward_requests => result,
        result = forward_responses => result,
    }
}

async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; stream.read_u32().await? as usize];
    stream.read_exact(&mut frame).await?;
    Ok(frame)
}

async fn write_frame(stream: &mut (impl AsyncWrite + Unpin), frame: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat()).await
}

fn read_i32(bytes: &[u8], offset: usize) -> i32 {
    i32::from_be_bytes(bytes[offset..offset + 4].try_into().unwrap())
}
