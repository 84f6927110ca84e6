//! Keeps what is logged at info and above, so that tests can count lines.

use std::{io::Write, sync::Once};

use parking_lot::Mutex;

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Recorder;

impl Write for Recorder {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let text = String::from_utf8_lossy(line).into_owned();
        // The harness shows it if the test fails.
        print!("{text}");
        LINES.lock().push(text);
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn capture() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| tracing_subscriber::fmt().with_writer(|| Recorder).init());
}

/// The lines, from all tests, that hold each of `parts`.
pub fn logged(parts: &[&str]) -> Vec<String> {
    LINES.lock().iter().filter(|line| parts.iter().all(|part| line.contains(part))).cloned().collect()
}
