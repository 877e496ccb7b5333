//! The connections. Their number, their rate, their buffers and their lives are all bounded.

use super::pages::{Page, Pages};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

/// A further one takes the place of the oldest, so that idle ones cannot keep a scraper out.
const MOST_CONNECTIONS: usize = 128;
/// Each connection carries one request, so this bounds their rate too.
const REST_AFTER_CONNECTION: Duration = Duration::from_millis(2);
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_LIFE: Duration = Duration::from_secs(15);
const LARGEST_HEADER: usize = 16 << 10;
/// The kernel's buffers count against a cgroup's limit too, and would otherwise grow to megabytes each.
const SOCKET_BUFFER: u32 = 16 << 10;

const TEXT: &str = "text/plain; charset=utf-8";
const EXPOSITION: &str = "text/plain; version=0.0.4; charset=utf-8";
const DIRECTIONS: &str = "memattach serves /metrics and /debug/pprof/heap.\n";
const NO_ANSWER: &str = "Nothing is recorded yet, or there is too little memory or time to read the recording now.\n";

pub struct Server {
    socket: TcpListener,
    runtime: Runtime,
}

impl Server {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_io().enable_time().build()?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.set_send_buffer_size(SOCKET_BUFFER)?;
        socket.set_recv_buffer_size(SOCKET_BUFFER)?;
        socket.bind(address)?;
        let socket = runtime.block_on(async { socket.listen(MOST_CONNECTIONS as u32) })?;
        Ok(Self { socket, runtime })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub fn run(self, pages: Arc<Pages>) {
        let mut open = VecDeque::<JoinHandle<()>>::new();
        self.runtime.block_on(async {
            loop {
                // An error is one client's, or a passing lack of descriptors.
                if let Ok((stream, _)) = self.socket.accept().await {
                    open.retain(|connection| !connection.is_finished());
                    open.push_back(tokio::spawn(serve(stream, pages.clone())));
                    for oldest in open.drain(..open.len().saturating_sub(MOST_CONNECTIONS)) {
                        oldest.abort();
                    }
                }
                sleep(REST_AFTER_CONNECTION).await;
            }
        });
    }
}

async fn serve(stream: TcpStream, pages: Arc<Pages>) {
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(LARGEST_HEADER)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service_fn(|request| answer(request, &pages)));
    let _ = timeout(LONGEST_LIFE, connection).await;
}

async fn answer(request: Request<Incoming>, pages: &Pages) -> hyper::http::Result<Response<Full<Bytes>>> {
    let reply = |status, kind| {
        let response = Response::builder().status(status).header(header::CONTENT_TYPE, kind);
        // Names from the target must stay text in a browser too.
        response.header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
    };
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        return reply(StatusCode::METHOD_NOT_ALLOWED, TEXT).header(header::ALLOW, "GET, HEAD").body(DIRECTIONS.into());
    }
    let (page, kind) = match request.uri().path() {
        "/metrics" => (Page::Metrics, EXPOSITION),
        // Parca and Alloy ask for the second by default. In Go too, both have the same four values.
        "/debug/pprof/heap" | "/debug/pprof/allocs" => (Page::Profile, "application/octet-stream"),
        _ => return reply(StatusCode::NOT_FOUND, TEXT).body(DIRECTIONS.into()),
    };
    match pages.get(page).await {
        Some(body) => reply(StatusCode::OK, kind).body(body.into()),
        None => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT).body(NO_ANSWER.into()),
    }
}
