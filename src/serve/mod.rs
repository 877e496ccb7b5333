//! `--listen`: answers Prometheus and the collectors of profiles while a recording grows.
//!
//! It reads the recording's file, so it shares no queue with the recorder and keeps no copy between two answers.
//! `http.rs` talks to clients on one thread, and `author.rs` makes the pages of `pages.rs` on another.

mod author;
mod http;
mod pages;

use crate::common::locked;
use crate::recording::Writer;
use author::{Author, Source};
use pages::Pages;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

/// Its weight in the scheduler is then a tenth of a job's thread.
const NICENESS: i32 = 10;

/// Serves until memattach ends.
pub struct Listener {
    pub address: SocketAddr,
    source: Arc<Mutex<Option<Source>>>,
}

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let server = http::Server::bind(address)?;
        let listener = Self { address: server.address()?, source: Arc::default() };
        let (pages, orders) = Pages::new();
        let author = Author::new(listener.source.clone(), pages.clone());
        in_background("author", move || author.run(orders))?;
        in_background("http", move || server.run(pages))?;
        Ok(listener)
    }

    /// From now on the answers are about this writer's recording.
    pub fn follow(&self, writer: &Writer, own_packages: &[String]) {
        *locked(&self.source) = Some(Source { file: writer.written(), own_packages: own_packages.to_vec() });
    }
}

fn in_background(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let humbly = || {
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
        work();
    };
    std::thread::Builder::new().name(name.into()).spawn(humbly).map(drop)
}
