//! `memattach top`. It is an ordinary recording, and the view is drawn from the file as that grows.

use super::attach;
use crate::analysis::Analysis;
use crate::capture::Observer;
use crate::recording::{self, Identity};
use crate::report::dashboard::{Dashboard, Order};
use anyhow::{Result, anyhow};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const KEY_WAIT: Duration = Duration::from_millis(100);
const REFRESH: Duration = Duration::from_millis(500);
/// Reading a large recording takes at most one part in this many of the time.
const READING_RATIO: u32 = 20;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  memattach top 1234", arg_required_else_help = true)]
pub struct Arguments {
    #[command(flatten)]
    attach: attach::Arguments,
}

pub fn run(arguments: Arguments) -> Result<()> {
    if !io::stdout().is_terminal() || !io::stdin().is_terminal() {
        return Err(attach::untouched(anyhow!("top needs a terminal\nIn a script or a pipe, use `memattach PID`.")));
    }
    let (plan, quit) = (arguments.attach.prepare()?, attach::interruption()?);
    let view = View { recording: plan.folder.recording(), quit: quit.clone(), thread: None };
    plan.record(&quit, view)
}

/// Gives the terminal back when it is dropped.
struct View {
    recording: PathBuf,
    quit: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Observer for View {
    fn started(&mut self, _: &Identity) {
        let (recording, quit) = (self.recording.clone(), self.quit.clone());
        self.thread = Some(std::thread::spawn(move || {
            // A terminal that has gone ends the recording, which is then saved as usual.
            let _ = show(&recording, &quit);
            let _ = ratatui::try_restore();
            quit.store(true, SeqCst);
        }));
    }
}

impl Drop for View {
    fn drop(&mut self) {
        self.quit.store(true, SeqCst);
        drop(self.thread.take().map(JoinHandle::join));
    }
}

fn show(recording: &Path, quit: &AtomicBool) -> io::Result<()> {
    let (mut terminal, mut dashboard, mut next_reading) = (ratatui::try_init()?, Dashboard::default(), Instant::now());
    while !quit.load(SeqCst) {
        let began = Instant::now();
        if began >= next_reading {
            recording::read(recording).iter().for_each(|recording| dashboard.update(&Analysis::new(recording)));
            next_reading = began + REFRESH.max(began.elapsed() * READING_RATIO);
        }
        terminal.draw(|frame| dashboard.draw(frame))?;
        let Some(Event::Key(KeyEvent { code, modifiers, .. })) =
            event::poll(KEY_WAIT)?.then(event::read).transpose()?
        else {
            continue;
        };
        match code {
            KeyCode::Char('q') | KeyCode::Esc => break,
            KeyCode::Char('c') if modifiers == KeyModifiers::CONTROL => break,
            KeyCode::Up | KeyCode::Char('k') => dashboard.move_choice(-1),
            KeyCode::Down | KeyCode::Char('j') => dashboard.move_choice(1),
            KeyCode::Char('h') => dashboard.order = Order::Held,
            KeyCode::Char('g') => dashboard.order = Order::Growth,
            KeyCode::Char('a') => dashboard.order = Order::Allocation,
            _ => {}
        }
    }
    Ok(())
}
