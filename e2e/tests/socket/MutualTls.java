import java.io.File;
import java.net.InetAddress;
import java.security.KeyStore;
import java.util.concurrent.CompletableFuture;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.SSLContext;
import javax.net.ssl.SSLServerSocket;
import javax.net.ssl.SSLSocket;
import javax.net.ssl.TrustManagerFactory;

/** Serves TLS from one volume's stores and calls it with another's. Arguments: each volume and its password. */
class MutualTls {
    public static void main(String[] arguments) throws Exception {
        InetAddress loopback = InetAddress.getLoopbackAddress();
        var server = (SSLServerSocket) context(arguments[0], arguments[1]).getServerSocketFactory().createServerSocket(0, 1, loopback);
        server.setNeedClientAuth(true);
        CompletableFuture.runAsync(() -> {
            try (var socket = server.accept()) {
                socket.getOutputStream().write("verified".getBytes());
            } catch (Exception error) {
                error.printStackTrace();
            }
        });
        try (var client = (SSLSocket) context(arguments[2], arguments[3]).getSocketFactory().createSocket(loopback, server.getLocalPort())) {
            System.out.print(new String(client.getInputStream().readNBytes(8)));
        }
    }

    static SSLContext context(String volume, String password) throws Exception {
        var keys = KeyManagerFactory.getInstance("PKIX");
        keys.init(KeyStore.getInstance(new File(volume, "keystore.p12"), password.toCharArray()), password.toCharArray());
        var trust = TrustManagerFactory.getInstance("PKIX");
        trust.init(KeyStore.getInstance(new File(volume, "truststore.p12"), password.toCharArray()));
        var context = SSLContext.getInstance("TLS");
        context.init(keys.getKeyManagers(), trust.getTrustManagers(), null);
        return context;
    }
}
