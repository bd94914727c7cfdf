//! Serves one connection, and bounds what it can cost. `axum::serve` has no TLS, timers or cap.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::{Extension, Router};
use futures::TryFutureExt;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Interest};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, timeout};
use tower::Layer;

use super::journal::Decision;
use super::queue::{ConnectionQueue, Ticket};
use super::{Fixed, Live};
use crate::pki::Certificate;

const LARGEST_HEAD: usize = 16 << 10;
const MOST_HEADERS: usize = 64;

/// After this, a connection gets no further request, so a busy client cannot keep its place for ever.
const LIFETIME: Duration = Duration::from_secs(60);

/// While every place is taken, this replaces both that and the time that a client has to send its request.
const WHEN_FULL: Duration = Duration::from_secs(1);

/// Closing with input unread resets the connection, which can cost the client the reply that says what was wrong.
const LINGER: Duration = Duration::from_millis(250);
const MOST_UNREAD: u64 = 256 << 10;

/// Who is on the other end of a connection.
#[derive(Clone)]
pub struct Peer {
    pub address: IpAddr,
    /// The client holds the first one's key. Nothing else about them has been checked.
    pub certificates: Arc<[Certificate]>,
    pub activity: Activity,
    /// A join outlives a caller who hangs up, and keeps the place until it ends.
    _place: Arc<OwnedSemaphorePermit>,
}

/// Since when we have been waiting for the client, unless it is waiting for us.
#[derive(Clone)]
pub struct Activity(Arc<Mutex<Option<Instant>>>);

impl Activity {
    /// Until `work` is done, the connection is not taken for slow.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
        let outcome = work.await;
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
        outcome
    }

    fn is_slow(&self) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).is_some_and(|since| since.elapsed() >= WHEN_FULL)
    }
}

pub struct Service {
    pub live: Live,
    pub fixed: Arc<Fixed>,
    router: Router,
    has_tls: bool,
}

impl Service {
    pub fn new(live: &Live, router: Router, has_tls: bool) -> Self {
        Self { live: live.clone(), fixed: Arc::clone(&live.get().fixed), router, has_tls }
    }

    pub async fn connection(
        self: Arc<Self>,
        stream: std::net::TcpStream,
        address: IpAddr,
        ticket: Ticket,
        queue: Arc<ConnectionQueue>,
    ) {
        let Ok(stream) = TcpStream::from_std(stream) else { return };
        let place = tokio::select! {
            place = timeout(self.fixed.limits.read_timeout.0, ticket.place(async { _ = stream.readable().await })) => place,
            () = self.fixed.stopping.cancelled() => return,
        };
        match place {
            // Boxed, so that a connection that waits does not carry the space for this.
            Ok(Some(place)) => Box::pin(self.in_place(stream, address, place, &queue)).await,
            Ok(None) => self.fixed.metrics.count_drop("no-room"),
            Err(_) => self.fixed.metrics.count_drop("slow"),
        }
    }

    async fn in_place(&self, stream: TcpStream, address: IpAddr, place: OwnedSemaphorePermit, queue: &ConnectionQueue) {
        // A client that gave up while it waited is not worth a handshake. Nor is a balancer's health check.
        if self.has_tls && stream.ready(Interest::READABLE).await.is_ok_and(|ready| ready.is_read_closed()) {
            return;
        }
        let activity = Activity(Arc::new(Mutex::new(Some(Instant::now()))));
        let place = Arc::new(place);
        let peer = Peer { address, certificates: Arc::new([]), activity: activity.clone(), _place: Arc::clone(&place) };
        tokio::select! {
            biased;
            () = self.handshake(stream, peer, queue) => {}
            () = once(|| queue.is_full() && activity.is_slow()) => self.fixed.metrics.count_drop("slow"),
        }
    }

    async fn handshake(&self, stream: TcpStream, peer: Peer, queue: &ConnectionQueue) {
        let address = peer.address;
        let _ = stream.set_nodelay(true);
        if !self.has_tls {
            return self.serve(stream, peer, queue).await;
        }
        // The TLS state is boxed, or each of the futures that it passes through would keep room for a copy.
        let handshake = Box::pin(self.live.get().tls.acceptor().accept(stream).map_ok(Box::new));
        match self.fixed.stopping.run_until_cancelled(timeout(self.fixed.limits.read_timeout.0, handshake)).await {
            Some(Ok(Ok(stream))) => {
                let certificates = stream.get_ref().1.peer_certificates().unwrap_or_default().into();
                self.serve(stream, Peer { certificates, ..peer }, queue).await;
            }
            Some(Ok(Err(error))) if error.kind() == io::ErrorKind::InvalidData => {
                tracing::debug!(caller = %address, %error, "a TLS handshake failed");
                let detail =
                    "The TLS handshake failed. Check the node's CA and clock, and the name that it calls.".to_owned();
                let (caller, outcome, reason) = (address.to_string(), "retry".to_owned(), "tls-handshake".to_owned());
                self.fixed.journal.add(Decision {
                    caller,
                    outcome,
                    reason,
                    detail,
                    cause: error.to_string(),
                    ..Decision::default()
                });
            }
            Some(_) | None => {}
        }
    }

    async fn serve(&self, mut stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, queue: &ConnectionQueue) {
        self.answer(&mut stream, peer, queue).await;
        let (mut rest, mut nowhere) = (stream.take(MOST_UNREAD), tokio::io::sink());
        let _ = timeout(LINGER, tokio::io::copy(&mut rest, &mut nowhere)).await;
    }

    async fn answer(&self, stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, queue: &ConnectionQueue) {
        let service = TowerToHyperService::new(Extension(peer).layer(self.router.clone()));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.fixed.limits.read_timeout.0)
            // A join goes on after a hang-up anyway, and watching for one takes another buffer.
            .half_close(true)
            .max_buf_size(LARGEST_HEAD)
            .max_headers(MOST_HEADERS)
            .serve_connection(TokioIo::new(stream), service);
        let mut connection = std::pin::pin!(connection);
        tokio::select! {
            biased;
            _ = &mut connection => return,
            _ = timeout(LIFETIME, self.fixed.stopping.cancelled()) => {}
            () = once(|| queue.is_full()) => {}
        }
        connection.as_mut().graceful_shutdown();
        // Time for the headers, the body and the join.
        let (read, join) = (self.fixed.limits.read_timeout.0, self.fixed.limits.join_timeout.0);
        let _ = timeout(read.saturating_mul(2).saturating_add(join), connection).await;
    }
}

/// Ends when `holds`, but not within [`WHEN_FULL`].
async fn once(holds: impl Fn() -> bool) {
    sleep(WHEN_FULL).await;
    while !holds() {
        sleep(WHEN_FULL / 4).await;
    }
}
