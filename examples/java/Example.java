// Sells a book, then works under a lock.
//
//   examples/java/build && java @examples/java/out/options Example [STEPS [STEP_MILLISECONDS]]

import io.grpc.Channel;
import io.grpc.Context;
import io.grpc.ManagedChannelBuilder;
import io.grpc.Metadata;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import io.grpc.stub.StreamObserver;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import lockusher.v1.*;

public class Example {
  static final Metadata.Key<String> REASON_KEY = Metadata.Key.of("lockusher-reason", Metadata.ASCII_STRING_MARSHALLER);
  static final Set<Status.Code> OUTCOME_UNKNOWN_CODES = Set.of(Status.Code.UNAVAILABLE, Status.Code.DEADLINE_EXCEEDED);

  /** Returns the sidecar's reason, such as INSUFFICIENT_STOCK, or the gRPC code if the error has none. */
  static String getReason(Throwable error) {
    Metadata trailers = Status.trailersFromThrowable(error);
    String reason = trailers == null ? null : trailers.get(REASON_KEY);
    return reason == null ? Status.fromThrowable(error).getCode().name() : reason;
  }

  /** Every attempt has the same request id, which makes the retries idempotent. */
  static DecrStockResponse sellItem(Channel channel, String item, String orderId) throws InterruptedException {
    var request = DecrStockRequest.newBuilder().setStockId(item).setQuantity(1).setRequestId(orderId).build();
    for (int attempt = 1; ; attempt++) {
      try {
        return StockServiceGrpc.newBlockingStub(channel).withDeadlineAfter(10, TimeUnit.SECONDS).decrStock(request);
      } catch (StatusRuntimeException error) {
        if (attempt == 5 || !OUTCOME_UNKNOWN_CODES.contains(error.getStatus().getCode())) throw error;
        Thread.sleep(200L * attempt);
      }
    }
  }

  /** Holds a lock until it is closed. A loss interrupts the thread that acquired it, and makes close() throw. */
  static final class Hold implements StreamObserver<HoldResponse>, AutoCloseable {
    final long token;
    private final Channel channel;
    private final Context.CancellableContext call = Context.current().withCancellation();
    private final CompletableFuture<Lease> grant = new CompletableFuture<>();
    private final ScheduledExecutorService scheduler = Executors.newSingleThreadScheduledExecutor();
    private final Thread worker = Thread.currentThread();
    private final long startNanos = System.nanoTime();
    private Future<?> timer;
    private String lossCause;
    private boolean isClosed;

    Hold(Channel channel, String name) {
      this.channel = channel;
      call.run(() -> LockServiceGrpc.newStub(channel).hold(HoldRequest.newBuilder().setName(name).build(), this));
      token = grant.join().getFencingToken();
    }

    /** A paused sidecar sends nothing, so a timer stops the work a fifth of the ttl before the lease expires. */
    @Override public synchronized void onNext(HoldResponse message) {
      if (isClosed) return;
      Lease lease = message.getLease();
      long delayNanos = startNanos + toNanos(lease.getElapsed()) + toNanos(lease.getTtl()) * 4 / 5 - System.nanoTime();
      if (timer != null) timer.cancel(false);
      timer = scheduler.schedule(() -> handleLoss("no renewal"), delayNanos, TimeUnit.NANOSECONDS);
      grant.complete(lease);
    }

    /** The lease is lost when the stream ends, for any reason. */
    @Override public void onError(Throwable error) {
      if (!grant.completeExceptionally(error)) handleLoss(getReason(error));
    }

    @Override public void onCompleted() {
      onError(Status.ABORTED.asException());
    }

    private synchronized void handleLoss(String cause) {
      if (isClosed || lossCause != null) return;
      lossCause = cause;
      worker.interrupt();
    }

    /** Returns once the lock is free. */
    @Override public void close() {
      synchronized (this) {
        isClosed = true;
      }
      scheduler.shutdownNow();
      if (lossCause != null) Thread.interrupted(); // A pending interrupt would cancel Release.
      var request = ReleaseRequest.newBuilder().setLeaseId(grant.join().getLeaseId()).build();
      try {
        LockServiceGrpc.newBlockingStub(channel).withDeadlineAfter(2, TimeUnit.SECONDS).release(request);
      } catch (StatusRuntimeException ignored) {
        // Cancelling the stream releases the lock too.
      }
      call.close();
      if (lossCause != null) throw new IllegalStateException("the lease is lost: " + lossCause);
    }

    private static long toNanos(com.google.protobuf.Duration duration) {
      return TimeUnit.SECONDS.toNanos(duration.getSeconds()) + duration.getNanos();
    }
  }

  public static void main(String[] args) throws InterruptedException {
    int stepCount = args.length > 0 ? Integer.parseInt(args[0]) : 3;
    long stepMillis = args.length > 1 ? Long.parseLong(args[1]) : 100;
    String address = System.getenv().getOrDefault("LOCKUSHER_ADDRESS", "127.0.0.1:7600");
    var channel = ManagedChannelBuilder.forTarget(address).usePlaintext().build();
    try {
      var sale = sellItem(channel, "book", UUID.randomUUID().toString());
      System.out.println("sold a book, " + sale.getRemaining() + " left");
    } catch (StatusRuntimeException error) {
      if (!getReason(error).equals("INSUFFICIENT_STOCK")) throw error;
      System.out.println("sold out");
    }

    try (var hold = new Hold(channel, "report")) {
      for (int step = 1; step <= stepCount; step++) {
        System.out.println("step " + step + " with token " + hold.token);
        Thread.sleep(stepMillis); // Your work, which must be interruptible. Send the token with each write.
      }
    }
  }
}
