//! The buffers into which `fuser` reads the kernel's requests.
//!
//! A thread that is being killed cannot fault a page in. If it has just taken a request that reaches an untouched page
//! of its buffer, the kernel fails that request with `EIO` instead of keeping it for the next server. `fuser` allocates
//! the buffers itself, so only the allocator can touch their pages beforehand.

use std::alloc::{GlobalAlloc, Layout, System};

/// The most data that one request may carry.
pub const MAX_WRITE: u32 = 128 << 10;
/// `fuser` allocates a little more than this for each thread, however small the requests are.
const BUFFER_SIZE: usize = 16 << 20;
const SMALLEST_PAGE: usize = 4096;

/// The system's allocator, except that the start of each large zeroed block is resident.
struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: each call goes to the system's allocator unchanged, under the contract that the caller has met.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        let block: *mut u8 = unsafe { System.alloc_zeroed(layout) };
        if layout.size() >= BUFFER_SIZE && !block.is_null() {
            // A request's headers take less than a page.
            for offset in (0..=MAX_WRITE as usize + SMALLEST_PAGE).step_by(SMALLEST_PAGE) {
                // SAFETY: the offset is inside the block, and the byte there is zero already.
                unsafe { block.add(offset).write_volatile(0) };
            }
        }
        block
    }
}

/// Fixes glibc's mmap threshold, to keep the request buffers out of the heap. glibc otherwise raises it when a large
/// block is freed, and may then zero a whole buffer, which makes all of it resident.
pub fn map_large_allocations() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes no pointers, and may be called at any time.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
    }
}
