//! A TCP proxy that simulates network latency.
//!
//! It uses blocking threads, because tokio's timers have a granularity of 1 ms, and the OS sleeps with a
//! precision of tens of microseconds.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

const TARGET_ROUND_TRIP: Duration = Duration::from_millis(1);
const CALIBRATION_STEPS: usize = 4;
const PING_COUNT: usize = 101;

/// Dropping it closes the listener. An open connection lasts until either peer closes it.
pub struct DelayProxy {
    address: SocketAddr,
    is_stopped: Arc<AtomicBool>,
}

impl DelayProxy {
    pub fn start(server: SocketAddr, one_way_delay: Duration) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (address, is_stopped) = (listener.local_addr()?, Arc::new(AtomicBool::new(false)));
        let proxy = Self { address, is_stopped: is_stopped.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !is_stopped.load(Ordering::SeqCst)) {
                let result = TcpStream::connect(server).and_then(|server| {
                    spawn_forwarder(client.try_clone()?, server.try_clone()?, one_way_delay)?;
                    spawn_forwarder(server, client, one_way_delay)
                });
                if let Err(error) = result {
                    eprintln!("the delay proxy failed to connect to {server}: {error}");
                }
            }
        });
        Ok(proxy)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for DelayProxy {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::SeqCst);
        // Unblocks `accept`.
        let _ = TcpStream::connect(self.address);
    }
}

/// Reads and writes on separate threads, so that the delays of pipelined messages overlap.
fn spawn_forwarder(mut source: TcpStream, mut destination: TcpStream, delay: Duration) -> io::Result<()> {
    destination.set_nodelay(true)?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 64 * 1024];
        while let Ok(length @ 1..) = source.read(&mut buffer)
            && sender.send((Instant::now() + delay, buffer[..length].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        for (deadline, chunk) in receiver {
            thread::sleep(deadline.saturating_duration_since(Instant::now()));
            if destination.write_all(&chunk).is_err() {
                break;
            }
        }
        let _ = destination.shutdown(Shutdown::Both);
    });
    Ok(())
}

/// Returns the one-way delay that gives [`TARGET_ROUND_TRIP`], after timer slack and thread wake-ups.
pub fn calibrate_delay() -> io::Result<Duration> {
    (0..CALIBRATION_STEPS).try_fold(TARGET_ROUND_TRIP / 2, |delay, _| {
        Ok((delay + TARGET_ROUND_TRIP / 2).saturating_sub(measure_round_trip(delay)? / 2))
    })
}

/// Returns the median round trip to an echo server through a proxy with `one_way_delay`.
pub fn measure_round_trip(one_way_delay: Duration) -> io::Result<Duration> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let proxy = DelayProxy::start(listener.local_addr()?, one_way_delay)?;
    let mut client = TcpStream::connect(proxy.address())?;
    let (mut server, _) = listener.accept()?;
    thread::spawn(move || {
        let mut byte = [0];
        while server.read_exact(&mut byte).and_then(|()| server.write_all(&byte)).is_ok() {}
    });
    let mut round_trips = Vec::new();
    for _ in 0..PING_COUNT {
        let sent_at = Instant::now();
        client.write_all(&[0])?;
        client.read_exact(&mut [0])?;
        round_trips.push(sent_at.elapsed());
    }
    Ok(*round_trips.select_nth_unstable(PING_COUNT / 2).1)
}
